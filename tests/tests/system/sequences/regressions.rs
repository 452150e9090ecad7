//! Shrunk sequences that once differed from kernel TCP.

use rsocket_tests::harness::Turn;

use crate::sequences::ON_ONE_HOST;
use crate::sequences::judge::judge;

fn agrees(list: &str) {
    let _turn = Turn::shared();
    let steps: Vec<_> = list.split("; ").map(String::from).collect();
    if let Err(difference) = judge(&ON_ONE_HOST, &steps, None) {
        let replay = difference.subject.replay(&steps);
        panic!("{}\nreplay: {replay}", difference.report);
    }
}

macro_rules! sequences {
    ($($name:ident: $list:literal,)*) => {$(
        #[test]
        fn $name() {
            agrees($list);
        }
    )*};
}

sequences! {
    an_exclusive_registration_upgrades:
        "client watch other in+out exclusive",
    a_time_out_ends_an_empty_recv_without_an_error:
        "upgrade; server recv recv 0",
    a_killed_last_holders_unread_bytes_reset_the_peer:
        "upgrade; client send write 1; server leave-to-child 0 kill",
    recvmmsg_gives_a_pending_error_first:
        "client send write 1; server close; client recv batch 0",
    a_childs_registration_reports_only_what_was_asked_for:
        "upgrade; client send write 1; fork 1 exit; server watch inner in+out level; wait inner",
    a_childs_registration_hides_none_of_its_parents:
        "upgrade; server send send 1; client watch inner in+out level; fork 1 exit; \
         server watch inner in+out edge; wait inner",
    an_edge_outlasts_a_move_to_a_child_and_to_a_proxy_socket:
        "upgrade; server watch other in+out edge; client send write 1; move-to-child; server pass",
    a_fork_with_a_full_socket_loses_no_event:
        "client watch inner in+out edge; server watch inner out level; upgrade; client fill; \
         fork 0 exec",
    a_childs_modified_registration_lasts:
        "upgrade; server send write 1; fork 2 kill; client watch inner in+out one-shot; \
         client watch inner in+out level; upgrade",
    an_outer_edge_outlasts_a_move_to_a_child:
        "upgrade; client watch inner in+out exclusive; nest edge; server send write 1; \
         move-to-child",
    a_childs_change_from_level_to_edge_reaches_its_parent:
        "upgrade; client watch inner in+out level; server send write 1; fork 1 exit; \
         client watch inner out edge; wait inner; wait inner",
    a_registration_is_modified_on_a_proxy_socket_in_a_child:
        "upgrade; client watch other in+rdhup edge; server send sendmsg 1; move-to-child; \
         server fill; client exec stdin plain 0; client watch other out level",
    a_proxy_socket_that_is_shut_both_ways_is_still_connected:
        "upgrade; server send write 1; client shutdown both; client low-water 2; \
         client shutdown write",
    a_child_hears_of_an_inner_set_in_the_middle_of_an_upgrade:
        "server watch inner out level; client send send 1; server stream send readv 0; \
         nest level; chat 3; move-to-child",
    a_one_shot_outlasts_a_fork_in_the_middle_of_an_upgrade:
        "client recv batch 1; server send sendmmsg 1; client recv recvmsg 0; \
         server send send+nosignal 1; client dup dup; client watch other out one-shot; \
         fork 1 _exit; client recv readchk 2; client close-copy newest",
    a_reset_shows_at_once_on_a_passed_socket:
        "upgrade; client send write 100; client close; server send write 1; server pass; \
         poll poll in 0; server send send 0",
    a_reset_socket_that_a_program_inherited_cannot_be_shut_down:
        "upgrade; server send write 100; client send write 1; server close; \
         client exec spawn plain 0; client shutdown write",
    a_child_that_polls_a_set_leaves_its_parents_registration:
        "upgrade; client watch inner in level; server send write 1; fork 1 _exit; \
         poll-set poll; wait inner; client drain; server send write 1; wait inner",
    a_closed_proxy_socket_leaves_its_sets_at_once:
        "upgrade; client send write 1; fork 3 exit; server watch other out edge; server drain; \
         server watch inner in+out level; client close; server close; wait inner",
    a_registration_outlasts_a_child_that_was_busy_on_a_proxy_socket:
        "upgrade; server watch inner in+out level; client send write 1; fork 2 exit; \
         server watch other out level; chat 69; upgrade; chat 69; wait inner",
    setting_the_low_water_mark_is_an_edge:
        "upgrade; server send write 1; client watch inner in edge; wait inner; \
         client low-water 1; wait inner",
    a_wait_reports_a_socket_that_goes_back_to_tcp_during_it:
        "upgrade; server watch inner in+out level; client watch inner out level; \
         client low-water 2; wait inner",
    a_wait_with_no_room_to_spare_reports_such_a_socket_too:
        "upgrade; server low-water 2; poll epollwait out 0",
    a_one_shot_fires_once_for_parent_and_child:
        "upgrade; client send write 1; server watch inner in+out one-shot; fork 1 _exit; \
         wait inner; wait inner",
    a_one_shot_fires_once_though_a_child_reads_its_bytes:
        "upgrade; client send write 1; server watch inner in+out one-shot; fork 2 _exit; \
         server drain; wait inner; wait inner",
    a_childs_proxy_socket_is_reported_once_in_every_set:
        "upgrade; server watch inner in+out level; client send write 1; fork 2 exit; \
         server watch other out edge; wait inner",
    a_nest_that_a_child_made_reports_only_the_programs_events:
        "fork 2 exit; server watch inner in level; nest level; upgrade; chat 69; wait outer",
    bytes_that_were_read_meanwhile_are_still_an_outer_edge:
        "upgrade; server watch inner in level; client watch inner out level; nest edge; \
         wait outer; client send write 1",
    adding_a_readable_socket_is_an_outer_edge:
        "upgrade; client watch inner out level; nest edge; wait outer; client send write 1; \
         server watch inner in level",
    a_reset_that_has_come_is_on_a_new_proxy_socket_at_once:
        "client watch other out exclusive; upgrade; grow; server send pwritev2 16385; server pass; \
         server send sendfile 1; server shutdown both; client send send+more 0; \
         client leave-to-child 2 exit; wait other",
    a_proxy_socket_does_not_repeat_a_reset_that_has_been_reported:
        "server interrupt jump ppoll asleep 5; upgrade; client sleep-in epollpwait 7264; \
         client shutdown both; server send write 530; client send sendmsg+nosignal 1; \
         client get-option tcp 35 3",
    a_one_shot_is_armed_again_after_a_child_has_read_its_bytes:
        "upgrade; client watch inner in+out edge-one-shot; server send sendmmsg 1; fork 5 exec; \
         upgrade; server get-option socket 63 0; chat 0; server low-water 0; \
         client close-copy newest; client watch inner in+out edge-one-shot",
    a_child_that_waits_after_taking_a_proxy_socket_gets_one_event:
        "upgrade; server send write 1; client watch inner in+out level; fork 2 exit; \
         client low-water 2; wait inner",
    a_registration_under_a_dead_childs_fd_is_still_reported:
        "fork 2 kill; server dup fcntl; server watch inner in level; upgrade; grow; \
         client send write 1; wait inner",
    a_shutdown_is_an_edge_for_unread_bytes:
        "upgrade; server watch inner in edge; client send write 1; wait inner; \
         server shutdown write; wait inner",
    recvmmsg_gives_the_error_of_a_reset_that_has_only_just_come:
        "client fill; chat 16; server send sendmsg 11; client send sendto 38; server close; \
         client recv batch 0",
}
