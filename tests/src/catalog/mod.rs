//! The lists of scenarios, from which both the `scenario` program and the tests are made.

mod in_c;
mod waiting;

/// Passes every scenario to the macro `$make`, grouped by its module in `src/bin/scenario`.
///
/// The word before a name is the [`Turn`](crate::harness::Turn) that its test takes. A scenario
/// that is missing here is dead code, which the lints reject.
#[macro_export]
macro_rules! catalog {
    ($make:ident) => {
        $make! {
            addresses {
                shared ipv4_upgrades,
                shared ipv4_upgrades_between_two_loopback_addresses,
                shared ipv6_upgrades,
                shared an_ipv4_client_of_a_dual_stack_listener_upgrades,
                shared an_ipv4_client_of_a_wildcard_listener_upgrades,
                shared a_dual_stack_client_of_an_ipv4_listener_upgrades,
                shared bytes_sent_before_accept_come_first,
                shared a_refused_connect_reports_its_error_once,
                shared a_connected_socket_ignores_and_reports_no_address,
                shared udp_passes_through,
                shared unix_sockets_pass_through,
            }
            calls {
                shared every_send_call_reaches_every_recv_call,
                shared empty_buffers_move_nothing,
                shared message_batches_cut_the_stream_by_their_buffers,
                shared peek_leaves_the_bytes_unread,
                shared waitall_waits_for_the_rest_or_the_end,
                shared trunc_discards_without_copying,
                shared more_joins_the_next_send,
                shared small_writes_arrive_whole,
                shared success_leaves_errno_alone,
                shared formatted_output_joins_the_stream,
            }
            closing {
                shared a_blocked_recv_keeps_the_connection_open,
                shared a_blocked_recv_keeps_what_it_has_and_waits_for_all,
                shared a_blocked_recv_sees_the_peer_close,
                shared a_blocked_recv_never_reads_its_numbers_next_owner,
                shared a_blocked_recv_outlasts_dup2_onto_its_number,
                shared a_blocked_send_finishes_before_end_of_file,
                shared shutdown_ends_a_blocked_send,
                shared eight_threads_close_as_their_server_does,
            }
            costs {
                shared short_connections_and_pipes_add_at_most_one_system_call_for_each_close,
                alone sending_to_a_spinning_reader_makes_no_system_call_per_message,
                alone an_idle_connection_sleeps_in_recv,
                alone an_idle_connection_sleeps_in_poll,
                alone a_hundred_idle_connections_sleep_in_epoll,
            }
            descriptors {
                shared every_copy_shares_the_stream_and_outlives_the_original,
                shared dup2_over_a_socket_closes_it,
                shared a_closed_sockets_number_reaches_its_next_owner,
                shared closing_all_higher_numbers_spares_a_connection,
                shared taking_the_highest_numbers_spares_a_connection,
                shared the_program_gets_the_lowest_free_numbers,
            }
            endings {
                shared a_half_closed_connection_still_carries_the_reply,
                shared close_delivers_both_lanes_before_end_of_file,
                shared close_wakes_the_peer,
                shared shutdown_wakes_a_reader_of_the_same_socket,
                shared close_with_unread_bytes_resets,
                shared close_with_nothing_unread_gives_the_last_bytes_and_end_of_file,
                shared a_reset_fails_the_next_send_once,
                shared close_without_lingering_resets,
                shared writing_to_a_closed_peer_works_once_then_raises_sigpipe,
                shared bytes_sent_just_before_exit_arrive,
            }
            hand_back {
                shared urgent_data,
                shared signal_driven_input,
                shared an_unknown_option,
                shared shutting_down_reading,
                shared a_stdio_stream,
                shared becoming_standard_input,
                shared passing_over_a_unix_socket,
            }
            holders {
                shared a_child_closes,
                shared a_child_closes_a_range,
                shared a_child_puts_another_file_in_its_place,
                shared a_child_exits_with_or_without_its_handlers,
                shared a_child_is_killed_and_not_yet_reaped,
                shared a_child_execs_and_the_socket_closes_on_exec,
                shared a_child_execs_and_keeps_the_socket,
                shared a_child_closes_one_of_two_copies_first,
                shared a_child_closes_every_other_descriptor_and_keeps_the_socket,
                shared a_grandchild_outlives_the_child,
                shared three_holders_become_two_then_one,
                shared a_child_only_reads_or_only_writes,
                shared both_ends_are_in_the_process_that_forks_again_and_again,
                shared the_parent_closes_and_the_child_is_left,
                shared the_parent_exits_and_the_child_is_left,
                shared the_parent_is_killed_and_the_child_is_left,
                shared the_holder_becomes_a_daemon,
                shared a_program_from_system_ends_before_its_own_child,
                shared a_program_from_popen_ends_before_its_own_child,
                shared a_plain_program_from_posix_spawn_ends_before_its_own_child,
                shared a_program_passes_the_socket_on_and_ends,
            }
            killed_peer {
                shared wakes_a_survivor_in_recv,
                shared wakes_a_survivor_in_poll,
                shared wakes_a_survivor_in_select,
                shared wakes_a_survivor_in_epoll,
                shared fails_a_blocked_sender,
                shared fails_a_sender_that_never_waits,
                shared leaves_its_last_words_to_a_reader_that_never_waits,
            }
            leaks {
                shared none_after_ninety_upgraded_connections,
                #[ignore = "long: tests/run --full runs it"]
                shared none_after_three_thousand_upgraded_connections,
                shared none_after_ten_thousand_sets_and_sockets,
                shared none_in_a_set_that_nobody_waits_on,
                #[ignore = "long: tests/run --full runs it"]
                shared none_after_two_hundred_thousand_connections,
                shared none_after_forks_and_programs_that_inherit_unread_bytes,
            }
            listeners {
                shared one_crosses_exec,
                shared one_becomes_a_programs_standard_input,
                shared one_crosses_a_unix_socket,
                shared a_child_closes_its_copy_and_exits,
                shared workers_are_replaced_under_load_and_lose_no_request,
                shared a_worker_without_privileges_accelerates_its_masters_listener,
                shared a_connection_outlasts_its_holders_privileges,
                shared a_child_without_privileges_takes_over_a_connection,
            }
            modes {
                shared fcntl_and_ioctl_switch_blocking,
                shared dontwait_lasts_for_one_call,
                shared accept4_sets_the_mode_from_the_start,
                shared fionread_counts_unread_bytes,
                shared a_receive_timeout_ends_the_wait,
                shared a_receive_timeout_ends_an_empty_recv,
                shared an_accepted_socket_inherits_the_listeners_timeout,
                shared a_send_timeout_ends_the_wait,
                shared a_low_water_mark_delays_readiness_and_recv,
                shared both_ends_write_a_mebibyte_before_either_reads,
                shared fifty_thousand_one_byte_writes_fit_unread,
                shared ten_thousand_requests_wait_for_a_server_that_is_not_reading,
            }
            next_reader {
                shared by_fork,
                shared by_fork_and_exec,
                shared by_exec_in_the_only_holder,
                shared by_posix_spawn,
                shared by_posix_spawn_with_a_dup2_action,
                shared by_system,
                shared by_popen,
                shared by_a_unix_socket,
                shared by_standard_input,
                shared by_fdopen,
                shared by_aio_read,
                #[ignore = "long: tests/run --full runs it"]
                shared by_every_route_in_every_state,
                shared endings_follow_them_across_exec,
                shared endings_follow_them_across_a_unix_socket,
                #[ignore = "long: tests/run --full runs it"]
                shared endings_follow_them_by_every_route,
                shared the_old_holder_goes_on_after_the_reader_took_none,
                shared the_old_holder_goes_on_after_the_reader_took_some,
                shared the_old_holder_goes_on_after_the_reader_took_all,
                shared readers_take_turns,
                shared an_uninterested_program_from_system_spares_the_parent,
                shared an_uninterested_program_from_popen_spares_the_parent,
                shared an_uninterested_program_from_posix_spawn_spares_the_parent,
                shared an_uninterested_program_from_fork_and_exec_spares_the_parent,
                shared a_failed_exec_spares_the_holder,
                shared other_descriptors_still_close,
            }
            options {
                shared everyday_ones_keep_the_ring,
                shared a_refused_one_changes_nothing,
                shared the_socket_describes_itself_as_tcp,
                shared tcp_info_follows_the_connections_state,
                shared corked_bytes_arrive_when_the_cork_is_pulled_or_by_themselves,
                shared corked_bytes_stay_in_order_across_the_upgrade,
                shared the_output_queue_empties_when_the_peer_has_the_bytes,
                shared fionread_counts_neither_end_of_file_nor_a_reset,
                shared a_low_water_mark_keeps_tcp_until_it_is_lifted,
                shared a_low_water_mark_counts_bytes_from_before_it_was_set,
                shared a_low_water_mark_holds_back_recv_of_bytes_from_before_it_was_set,
                shared lowering_a_low_water_mark_wakes_a_registration,
                shared a_low_water_mark_yields_to_a_short_buffer_a_timeout_and_end_of_file,
                shared a_lingering_close_delivers_everything,
                shared a_lingering_close_waits_for_a_slow_reader,
                shared so_error_takes_a_reset_once_and_leaves_the_bytes,
            }
            processes {
                shared unread_bytes_reach_either_holder_once_after_fork,
                shared a_child_goes_on_after_its_parent_closes,
                shared a_connection_with_two_holders_is_on_tcp,
                shared the_parent_writes_and_the_child_reads,
                shared a_busy_server_forks_a_child_that_touches_nothing,
                shared both_holders_write_in_turn,
                shared an_inherited_listener_accelerates_in_child_and_parent,
                shared spawning_spares_close_on_exec_connections,
                shared a_program_from_system_uses_an_inherited_connection,
                shared a_program_from_wordexp_uses_an_inherited_connection,
                shared a_program_from_posix_spawn_uses_an_inherited_connection,
                shared a_connection_crosses_exec,
            }
            sendfile {
                shared moves_the_offset_or_the_file_position,
                shared carries_a_file_larger_than_the_ring,
                shared a_full_socket_moves_the_position_only_by_what_it_took,
                shared wrong_arguments_move_nothing,
                shared a_shut_socket_raises_sigpipe_and_keeps_the_position,
                shared reads_a_socket_into_a_pipe,
            }
            signals {
                shared a_handler_interrupts_recv,
                shared sa_restart_resumes_recv_unless_it_has_a_timeout,
                shared sa_restart_never_resumes_a_readiness_wait,
                shared an_ignored_signal_interrupts_nothing,
                shared a_handler_sends_on_the_socket_whose_recv_it_interrupted,
                shared a_handler_sends_on_the_socket_whose_send_it_interrupted,
                shared the_program_sees_its_own_handlers,
            }
            splicing {
                shared into_a_socket_takes_what_is_asked_or_what_is_there,
                shared out_of_a_socket_takes_what_is_asked_or_what_is_there,
                shared an_empty_pipe_blocks_unless_told_not_to,
                shared an_empty_socket_blocks_by_its_own_mode,
                shared a_full_pipe_leaves_the_bytes_in_the_socket,
                shared a_small_pipe_takes_the_bytes_in_parts,
                shared a_full_socket_leaves_the_bytes_in_the_pipe,
                shared a_socket_with_little_room_never_blocks_when_told_not_to,
                shared a_pipe_without_a_reader_raises_sigpipe_and_loses_nothing,
                shared end_of_file_comes_after_the_bytes,
                shared a_reset_comes_after_the_bytes,
                shared wrong_arguments_move_nothing,
                shared a_proxy_upgrades_both_of_its_connections,
            }
            stand_in_endings {
                shared a_close_afterwards_gives_end_of_file,
                shared the_peer_hears_of_a_close_only_from_the_last_holder,
                shared bytes_that_nobody_reads_reset_the_peer,
                shared a_close_delivers_all_that_a_slow_peer_has_not_read,
                shared a_shutdown_from_before_still_holds,
                shared an_abort_reaches_a_peer_that_is_not_reading,
                #[ignore = "long: tests/run --full runs it"]
                shared a_late_reader_gets_every_byte_after_writing_to_a_closed_peer,
            }
            stand_ins {
                shared options_set_before_are_kept,
                shared options_set_meanwhile_are_kept,
                shared urgent_data_crosses_both_ways,
                shared every_copy_goes_on_in_order,
                shared a_copy_made_after_a_childs_program_goes_on_in_order,
                shared a_holder_from_an_earlier_fork_goes_on_in_order,
                shared edges_and_one_shots_keep_their_state,
                shared a_thread_that_waits_for_a_hang_up_still_hears_it,
                shared a_blocked_sender_goes_on_in_order,
                shared ipv6_keeps_its_addresses,
                shared forty_connections_are_inherited_at_once,
                shared a_passed_socket_outlives_its_sender_and_is_passed_again,
                shared blocking_threads_stream_while_programs_come_and_go,
                shared poll_streams_while_programs_come_and_go,
                shared edge_triggered_epoll_streams_while_programs_come_and_go,
            }
            streams {
                shared arrive_exactly_with_blocking_threads,
                shared arrive_exactly_with_poll,
                shared arrive_exactly_with_select,
                shared arrive_exactly_with_level_triggered_epoll,
                shared arrive_exactly_with_edge_triggered_epoll,
                shared arrive_exactly_on_one_core,
                alone under_a_tenth_of_a_gibibyte_crosses_tcp,
                alone a_transfer_on_one_core_stays_on_the_ring,
                #[ignore = "long: tests/run --full runs it"]
                alone a_transfer_outlasts_32_bit_counters,
                shared separate_programs_upgrade,
                shared a_plain_server_gets_exactly_the_programs_bytes,
                shared a_plain_client_gets_exactly_the_programs_bytes,
                shared a_long_waitall_from_a_plain_peer_is_never_cut_short,
            }
            threads {
                shared a_blocked_reader_hears_the_reply_after_another_threads_writes_upgrade,
                shared writers_records_arrive_whole_and_in_order,
                shared readers_get_each_record_once,
                shared each_sleeping_reader_wakes_for_its_own_byte,
                shared a_spinning_reader_gets_only_data_or_eagain_while_another_thread_sends,
                shared churn_never_reaches_the_wrong_object,
                shared a_child_can_send_though_another_thread_was_sending_at_the_fork,
            }
            urgent {
                shared asking_for_none_fails_and_keeps_the_ring,
                shared the_mark_follows_the_unread_bytes,
                shared only_the_last_byte_of_a_send_is_urgent,
                shared inline_it_stays_in_the_stream,
                shared a_second_urgent_byte_makes_the_first_ordinary,
                shared unread_ring_bytes_keep_every_urgent_byte_after_them,
                shared an_urgent_byte_that_is_next_gives_way_to_a_second,
                shared leftover_bytes_keep_the_urgent_bytes_after_them,
                shared it_follows_bytes_that_spilled,
                shared it_wakes_a_sleeper_and_raises_sigurg,
                shared a_blocked_reader_skips_it,
                shared it_comes_before_end_of_file,
            }
        }
    };
}
