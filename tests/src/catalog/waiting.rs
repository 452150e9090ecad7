//! The scenarios of `poll`, `select` and epoll.

/// As [`catalog`](crate::catalog), for the modules in `src/bin/scenario/waiting`.
#[macro_export]
macro_rules! waiting_catalog {
    ($make:ident) => {
        $make! {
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
            readiness {
                shared input_is_reported_until_it_is_read,
                shared input_wakes_a_sleeper,
                shared timeouts_run_their_full_length,
                shared pipes_and_sockets_are_reported_together,
                shared shutdowns_are_reported_as_hang_ups,
                shared a_full_socket_wakes_its_reader_and_its_writer_apart,
            }
        }
    };
}
