//! The scenarios of `poll`, `select` and epoll.

/// As [`catalog`](crate::catalog), for the modules in `src/bin/scenario/waiting`.
#[macro_export]
macro_rules! waiting_catalog {
    ($make:ident) => {
        $make! {
            closed_waits {
                shared poll_keeps_the_connection_open_until_input_wakes_it,
                shared poll_reports_the_closed_number_when_another_wakes_it,
                shared poll_looks_at_the_numbers_next_owner_when_it_wakes,
                shared a_number_that_was_closed_before_the_call_is_refused,
                shared epoll_forgets_a_closed_socket_and_sleeps_on,
                shared a_closed_set_still_wakes_its_sleeper,
                shared a_wait_outlasts_its_number_while_the_set_has_another,
            }
            epoll {
                shared level_triggering_repeats_until_read,
                shared edge_triggering_fires_once_for_each_arrival_or_modification,
                shared an_edge_carries_all_current_events,
                shared one_shot_stays_silent_until_rearmed,
                shared control_errors_are_linuxs,
                shared a_registration_from_before_connect_follows_the_upgrade,
                shared a_copy_of_a_set_shares_its_registrations,
                shared every_set_hears_of_the_same_input,
                shared a_registration_lasts_until_the_last_copy_closes,
                shared a_small_event_buffer_starves_nobody,
                shared control_from_another_thread_wakes_a_sleeper,
            }
            epoll_modes {
                shared exclusive_errors_are_linuxs,
                shared every_mode_follows_the_upgrade_and_the_way_back,
                shared input_wakes_at_least_one_of_two_exclusive_sets,
                shared one_shots_in_two_sets_follow_the_upgrade,
                shared a_spent_one_shot_stays_spent_across_the_upgrade_and_back,
                shared an_armed_one_shot_stays_armed_across_the_upgrade,
                shared a_one_shot_goes_to_one_of_several_threads_at_a_time,
                shared a_new_registration_has_one_first_edge,
                shared two_numbers_of_a_socket_are_two_registrations,
                shared a_registration_that_outlives_its_number_reports_unread_bytes,
                shared a_client_waits_in_epoll_for_a_server_without_the_library,
            }
            nesting {
                shared a_set_is_readable_exactly_while_it_has_an_event,
                shared an_inner_edge_or_one_shot_counts_until_it_is_taken,
                shared input_wakes_a_sleeper_at_any_height,
                shared the_highest_tower_that_linux_allows_works,
                shared an_outer_edge_fires_once_for_each_arrival,
                shared an_outer_one_shot_is_spent_only_on_a_real_event,
                shared a_loop_over_nested_sets_follows_the_upgrade,
                shared a_watcher_that_slept_through_the_upgrade_hears_the_ring,
                shared a_watcher_sleeps_through_a_return_to_tcp,
                shared threads_sleep_on_the_inner_and_the_outer_set_at_once,
                shared a_set_joins_and_leaves_several_outer_sets,
                shared both_levels_mix_sockets_and_pipes_fairly,
                shared a_hang_up_and_room_to_write_reach_the_outer_set,
                shared idle_watchers_use_no_processor_time_and_leave_no_descriptors,
                shared no_wake_up_is_lost_among_threads_that_wait_at_different_levels,
            }
            random_sets {
                shared flat_sets_agree_with_linux,
                shared nested_sets_agree_with_linux,
            }
            readiness {
                shared input_is_reported_until_it_is_read,
                shared input_wakes_a_sleeper,
                shared timeouts_run_their_full_length,
                shared pipes_and_sockets_are_reported_together,
                shared shutdowns_are_reported_as_hang_ups,
                shared a_full_socket_wakes_its_reader_and_its_writer_apart,
                shared each_flag_is_reported_only_when_asked_for,
                shared a_reset_and_urgent_data_wake_a_sleeper,
                shared poll_answers_each_entry_for_one_socket_apart,
                shared time_outs_are_checked_and_select_leaves_what_is_left,
                shared a_loop_on_any_call_follows_the_upgrade,
                shared a_signal_ends_a_wait_on_a_set_inside_another_wait,
            }
            shared_sets {
                shared the_parent_goes_on_with_its_sets_after_a_snapshot,
                shared a_child_holds_up_new_connections_only_until_it_closes_the_set,
                shared a_child_makes_a_set_of_its_own,
                shared a_daemon_goes_on_with_the_inherited_set,
                shared a_childs_changes_hold_after_it_has_gone,
                shared two_processes_that_wait_on_one_set_both_hear,
                shared a_set_that_crosses_a_unix_socket_reports_unread_bytes_and_later_ones,
                shared a_set_that_we_did_not_see_made_holds_a_set_of_ours,
                shared a_program_that_inherits_the_set_and_ignores_it_costs_nothing,
                shared a_new_program_finds_the_unread_bytes_through_the_inherited_set,
                shared the_parent_hears_of_unread_bytes_that_its_child_registered,
                shared a_childs_registration_follows_its_socket_to_a_stream,
            }
        }
    };
}
