//! The scenarios in C, for what Rust cannot express: `vfork`, `siglongjmp`, cancellation.

/// Passes every scenario in C to the macro `$make`, grouped by its source file in `c/`.
///
/// Each line has the name of the test, then the name that the program takes as its argument.
#[macro_export]
macro_rules! c_catalog {
    ($make:ident) => {
        $make! {
            bulk {
                a_stream_upgrades_within_4_mib: upgrade_within_4_mib,
                a_send_timeout_ends_a_write_to_a_reader_that_goes_on: time_out_while_the_reader_goes_on,
            }
            counts {
                epoll_writes_nothing_beyond_its_count: leave_the_rest_of_an_epoll_array,
                epoll_takes_any_room_that_linux_does: claim_more_room_than_an_epoll_array_has,
                a_socket_in_a_large_set_notices_a_killed_peer_between_waits: read_past_a_large_set_from_a_killed_peer,
                select_reads_as_much_of_a_set_as_linux_does: select_with_the_limit_as_its_count,
                poll_takes_one_socket_in_every_entry: poll_one_socket_in_every_entry,
                select_takes_more_descriptors_than_a_lowered_limit: select_more_descriptors_than_a_lowered_limit,
            }
            exhaustion {
                without_a_spare_descriptor_a_connection_stays_on_tcp: no_descriptor_for_an_upgrade,
                the_program_can_have_every_descriptor: the_program_wants_every_descriptor,
                without_a_spare_descriptor_a_fork_shares_unread_bytes: no_descriptor_for_a_fork,
                without_spare_memory_a_connection_stays_on_tcp: no_memory_for_an_upgrade,
                without_spare_memory_new_connections_work: no_memory_for_new_connections,
                without_spare_memory_a_ring_stays_small: no_memory_for_a_larger_ring,
            }
            room {
                every_function_that_opens_gets_the_same_numbers: every_way_to_open,
                a_call_is_retried_after_a_shortage_that_no_hook_saw: retry_after_an_unseen_shortage,
                files_that_libc_opens_for_itself_find_room: files_opened_inside_libc,
                a_message_full_of_descriptors_finds_room: many_passed_at_once,
                f_dupfd_gets_the_number_that_it_asks_for: copies_at_high_numbers,
                only_as_many_connections_fall_back_as_are_needed: only_as_many_as_needed,
                a_lowered_limit_costs_no_ring: a_lowered_limit,
                epoll_reports_unread_bytes_with_every_number_taken: unread_bytes_in_sets,
                a_set_that_is_first_polled_near_the_limit_reports_unread_bytes: nesting_near_the_limit,
                unread_bytes_can_be_added_to_a_nested_set_near_the_limit: adding_to_a_nested_set,
                a_hard_limit_that_is_used_up_costs_no_reset: a_full_table_under_a_hard_limit,
                a_lowered_hard_limit_that_is_used_up_costs_no_reset: a_full_table_under_a_lowered_hard_limit,
                a_busy_server_at_its_hard_limit_starts_no_relays: a_backlog_under_a_hard_limit,
                a_holder_near_the_limit_can_fetch_its_proxy_socket: reading_after_a_relay_has_started,
                a_sleeper_in_epoll_is_woken_with_every_number_taken: rearming_under_a_sleeper,
                threads_asleep_on_rings_keep_no_number: threads_asleep_on_rings,
                several_threads_get_every_number: several_threads_at_once,
                open_stays_cancellable_and_safe_in_a_handler: handlers_and_cancellation,
                some_of_a_crowd_near_the_limit_upgrade: a_crowd_near_the_limit,
            }
            slow_closes {
                a_peers_lingering_socket_does_not_hold_up_exec: before_exec,
                a_peers_lingering_socket_does_not_hold_up_fork: before_fork,
            }
            listings {
                every_listed_descriptor_can_be_used: each_way,
                a_child_lists_only_the_programs_descriptors: in_children,
                a_loop_can_close_all_that_is_listed: closing_all_that_is_listed,
                glob_nftw_and_fts_find_only_the_programs_descriptors: walks,
                other_directories_keep_entries_with_such_names: other_directories_keep_such_names,
            }
            fd_limit {
                a_wait_for_input_sleeps_until_it_comes: wait_for_a_byte,
                end_of_file_and_a_reset_end_a_wait: wait_for_an_ending,
                a_long_write_gets_through: write_more_than_fits,
                poll_refuses_more_entries_than_the_limit: poll_around_the_limit,
                a_new_connection_works_on_tcp: stay_on_tcp_with_no_fds,
            }
            forms {
                the_64_forms_reach_the_ring: large_file_forms,
                each_form_of_dprintf_reaches_the_ring: formatted_forms,
                the_fortified_forms_still_catch_an_overflow: fortified_forms,
                a_connection_made_and_used_through_libcs_syscall_upgrades: a_whole_life_through_syscall,
                wrong_arguments_fail_as_on_linux: wrong_arguments,
                a_null_buffer_gives_efault: null_buffers,
                message_headers_come_back_as_on_linux: message_headers,
                fcntl_and_ioctl_pass_each_kind_of_argument: control_calls,
                waits_with_no_descriptors_sleep: sleep_with_no_descriptors,
            }
            hidden_holders {
                a_child_that_is_stopped_before_it_runs_still_holds_the_socket: stop_a_child_for_long,
                killing_both_sides_of_a_fork_does_not_cost_the_ring: kill_both_sides_of_a_fork,
                a_forked_child_with_its_parents_pid_holds_the_socket: fork_with_the_same_pid,
                a_vfork_child_with_its_parents_pid_closes_only_its_own_socket: vfork_with_the_same_pid,
                an_old_process_reads_a_socket_that_an_heir_sent_it: send_on_to_an_old_process,
                a_new_program_can_lock_all_of_an_inherited_socket: lock_an_inherited_socket,
            }
            idle_rings {
                every_wait_sheds_an_idle_connections_large_rings: shed_in_every_wait,
                heartbeats_do_not_keep_a_large_ring: shed_despite_heartbeats,
                a_close_frees_the_large_rings_of_a_stopped_peer: close_under_a_stopped_peer,
                shedding_a_large_ring_keeps_its_unread_bytes: keep_unread_bytes,
            }
            memory_limits {
                mlockall_locks_only_the_programs_memory: lock_in_every_way,
                mlockall_fails_as_on_linux: refuse_to_lock,
                rings_take_little_of_a_limit_on_address_space: limit_address_space_first,
                rings_give_way_to_a_lowered_limit_on_address_space: limit_address_space_later,
                the_reserve_gives_way_to_a_lowered_limit_on_data: limit_data_later,
                a_small_cgroup_can_send_to_a_peer_with_no_limit: send_from_a_small_cgroup,
                a_small_cgroup_pays_for_few_of_its_sockets: open_many_in_a_small_cgroup,
                rings_give_way_to_a_program_that_grows_in_its_cgroup: grow_in_a_cgroup,
            }
            inheriting {
                a_stream_reads_the_reply_to_a_half_close: reply_then_close_after_a_half_close,
                a_parents_stream_follows_its_childs_output: print_after_a_childs_output,
                a_close_at_the_descriptor_limit_spares_other_holders: close_with_no_descriptor_to_spare,
                a_program_inherits_many_connections_near_the_limit: inherit_many_with_few_descriptors_to_spare,
                holders_can_lock_a_socket: use_a_socket_as_a_mutex,
                a_killed_last_holders_unread_bytes_reset_the_peer: kill_the_last_holder,
                unread_bytes_that_close_on_exec_reset_the_peer: close_on_exec_in_the_last_holder,
                a_last_holder_that_is_killed_after_reading_gives_end_of_file: kill_the_last_holder_after_it_read,
            }
            inline_calls {
                inline_reads_and_writes_keep_their_order: read_and_write,
                an_inline_wait_hears_every_byte: wait_for_input,
                after_an_inline_close_a_write_reaches_the_next_file: close_then_open,
                before_any_scan_a_long_write_reaches_the_next_file: close_then_open_before_the_scan,
                after_an_inline_close_range_every_number_is_the_programs: close_everything_then_open,
                the_child_of_a_program_with_inline_calls_stays_on_tcp: in_a_child,
            }
            kernel_tls {
                records_that_are_unread_on_the_ring_are_decrypted: start_with_unread_records,
            }
            interruptions {
                every_signal_interrupts_every_wait: every_signal,
                a_signal_interrupts_a_wait_that_the_library_has_just_woken: signal_as_the_library_wakes_the_sleeper,
                a_restarted_read_keeps_errno: restarts,
                cancelling_a_woken_thread_loses_no_event: cancel_a_thread_that_an_event_has_woken,
                sendfile_and_libcs_syscall_are_no_cancellation_points: no_cancellation_points,
                real_time_signals_of_several_numbers_keep_their_order: queue_values_of_three_numbers,
                two_signals_that_a_mask_lets_in_are_blocked_again: two_signals_under_a_mask,
                a_mask_lets_a_signal_into_a_wait_with_no_time: let_a_signal_into_a_glance,
                a_handler_runs_under_the_waits_mask: handle_under_a_waits_mask,
                cancellation_ends_a_call_that_is_half_done: half_done_calls,
                a_sandboxed_thread_keeps_its_cancellation_type: cancellation_type_in_a_sandbox,
                real_time_signals_keep_their_order_and_context_on_their_own_stack: queue_values_for_a_handler_on_its_own_stack,
            }
            keep_alive {
                a_short_write_after_a_second_crosses_tcp_whole: short_writes,
                a_long_write_after_a_second_puts_little_on_tcp: long_writes,
                a_ring_can_grow_after_a_keep_alive: larger_writes_follow,
            }
            long_calls {
                each_call_is_cut_at_the_same_length: cut_at_the_limit,
                ranges_that_overflow_fail_as_on_linux: overflowing_ranges,
                a_write_with_a_bad_address_moves_nothing: bad_addresses,
            }
            tcp_info {
                tcp_info_counts_both_lanes: counts,
                tcp_info_is_cut_to_any_length: any_length,
                tcp_info_counts_ring_bytes_in_a_child_and_on_a_proxy_socket: other_holders,
                tcp_info_counts_ring_bytes_after_exec_and_passing: other_programs,
                tcp_info_counts_once_on_a_proxy_in_another_network: proxy_in_another_network,
                tcp_info_counts_ring_bytes_in_a_sandbox: sandbox,
                tcp_info_counts_once_on_a_proxy_in_a_sandbox: proxy_in_a_sandbox,
                tcp_info_counts_once_when_the_real_socket_has_gone: proxy_of_an_ended_connection,
                tcp_info_times_bytes_that_nobody_has_read: times,
                the_output_queue_holds_ring_bytes_that_wait_for_tcp: output_queue,
            }
            late_waiters {
                three_children_that_keep_only_the_set_all_hear: wait_in_three_children,
                a_child_hears_of_a_connection_made_after_the_fork: wait_for_a_later_connection,
                a_child_hears_through_a_set_that_its_parent_closed: wait_on_a_closed_set,
                a_child_hears_through_an_outer_set_that_its_parent_closed: wait_on_a_closed_outer_set,
                a_child_that_closed_the_socket_hears_of_bytes_from_before_the_fork: wait_for_bytes_from_before_the_fork,
                a_child_sees_its_parents_changes_while_bytes_are_unread: change_a_registration_with_bytes_unread,
                a_new_program_hears_through_the_set_however_busy_its_parent_was: wait_in_a_new_program,
                a_new_program_hears_through_the_set_while_its_parent_makes_no_call: wait_in_a_new_program_at_once,
                a_new_program_rearms_a_one_shot_that_fired_on_the_ring: rearm_in_a_new_program,
                a_set_that_a_child_sent_away_reports_its_parents_socket: wait_on_a_set_that_a_child_sent,
            }
            later_objects {
                an_object_with_inline_calls_takes_connections_back_before_it_runs: with_inline_calls,
                loading_harmless_objects_puts_no_byte_on_tcp: harmless_ones,
                an_object_in_the_place_of_an_unloaded_one_is_scanned: in_the_place_of_a_harmless_one,
                a_harmless_object_whose_file_is_replaced_stays_harmless: harmless_in_memory,
                replacing_an_objects_file_does_not_hide_its_calls: harmless_on_disk,
                a_second_libc_keeps_the_process_on_tcp: in_a_new_namespace,
                an_auditor_keeps_the_process_on_tcp: under_an_auditor,
                a_broken_object_keeps_the_process_on_tcp: with_broken_unwind_tables,
                trusted_inline_calls_do_not_stop_an_upgrade: trusted,
                objects_come_and_go_while_another_thread_is_busy: while_another_thread_is_busy,
                liburing_counts_once_a_ring_is_set_up: set_up_liburing,
                the_scan_spares_record_locks_on_loaded_files: record_locks_stay,
                code_that_cannot_be_read_keeps_the_process_on_tcp: with_unreadable_code,
            }
            lookup {
                dlsym_on_libc_reaches_the_ring: by_handle,
                dlvsym_reaches_the_ring: by_version,
                libcs_aliases_reach_the_ring: by_alias,
                libcs_private_forms_reach_the_ring: without_cancellation,
                pointers_that_the_loader_fills_reach_the_ring: from_data,
                functions_found_before_any_constructor_reach_the_ring: before_constructors,
                a_deep_bound_plugin_reaches_the_ring: from_a_deep_bound_plugin,
                libc_is_redirected_where_no_page_may_become_executable: without_writable_code,
                an_earlier_preload_sees_each_call_once: wrapper_first,
                a_later_preload_sees_each_call_once: wrapper_last,
                the_bare_sigaction_shows_the_programs_handler: through_syscall_a_handler_is_the_programs,
                switched_off_the_library_leaves_libc_alone: switched_off,
                in_a_program_that_is_left_out_the_library_leaves_libc_alone: left_out,
                an_earlier_constructor_keeps_the_process_on_tcp: after_an_earlier_constructor,
                a_function_that_a_resolver_chose_reaches_the_ring: through_a_resolver,
                the_old_posix_spawn_keeps_its_behaviour: spawn_as_old_programs_do,
                a_function_that_libc_lacks_is_not_found: no_new_names,
            }
            namespaces {
                a_new_network_namespace_keeps_the_stream: new_network,
                a_new_pid_namespace_keeps_the_stream: new_processes,
                new_user_and_mount_namespaces_keep_the_stream: new_user_and_mounts,
                a_root_with_no_proc_keeps_the_stream: no_proc,
                a_vfork_childs_move_keeps_the_stream: move_in_a_vfork_child,
                a_holder_in_another_network_follows_a_relay: another_holder_moves,
                a_holder_in_a_sandbox_follows_a_relay: another_holder_enters_a_sandbox,
                a_socket_of_another_network_stays_on_tcp: twins,
                one_threads_move_keeps_the_other_threads_streams: one_thread_moves,
                a_move_keeps_a_sockets_cookies_and_buffer_size: options_after_a_move,
            }
            proxies {
                new_programs_see_the_real_addresses: addresses_in_programs,
                new_programs_see_addresses_of_each_family: addresses_of_each_family,
                a_receiver_sees_the_real_addresses: addresses_in_a_receiver,
                a_reset_takes_the_peers_address_only: addresses_after_a_reset,
                a_disconnect_ends_the_old_addresses: addresses_after_a_disconnect,
                a_remote_peer_never_looks_local: remote_peer,
                a_remote_peer_never_looks_local_where_namespaces_are_denied: remote_peer_with_no_namespaces,
                a_shutdown_for_reading_is_not_the_peers_close: shut_for_reading,
                a_disconnected_proxy_keeps_the_real_port: port_after_a_disconnect,
                another_holders_disconnect_ends_the_old_addresses: another_holder_connects_elsewhere,
                a_filter_that_rules_a_proxy_out_keeps_the_stream: calls_of_a_proxy_are_denied,
                an_unreachable_relay_never_gives_an_end_of_file: unreachable_relay,
                a_proxy_needs_no_loopback: loopback_is_down,
                a_relay_ends_with_its_connection: relay_ends_with_its_connection,
            }
            nonblocking {
                no_kind_of_large_write_sleeps: write_large_blocks,
                small_writes_do_not_sleep: write_small_messages,
                a_blocking_write_does_not_wait_for_a_small_ring: block_on_a_small_ring,
                every_wait_ends_and_the_next_write_succeeds: wait_for_output,
                a_bulk_sender_stays_on_the_ring: take_turns_with_the_reader,
                a_keep_alive_refuses_no_write: keep_tcp_alive,
                a_small_ring_that_does_not_pay_is_given_up: write_only_large_with_the_budget_spent,
                with_the_budget_spent_only_large_writes_use_tcp: mix_sizes_with_the_budget_spent,
            }
            own_names {
                a_programs_own_definitions_get_only_its_own_calls: signals_and_sockets_work,
            }
            own_stack {
                a_thread_with_the_smallest_stack_upgrades_a_connection: upgrade_on_the_smallest_stack,
                handlers_run_on_the_stack_of_the_call_that_they_interrupt: run_handlers_on_the_callers_stack,
                a_second_signal_spares_the_frames_on_an_alternate_stack: nest_signals_on_an_alternate_stack,
                threads_in_read_cost_little_and_leave_nothing_behind: sleep_in_many_threads,
                mlockall_locks_no_stack_of_the_librarys: sleep_after_mlockall,
                threads_in_read_leave_the_program_its_address_space: sleep_under_an_address_space_limit,
            }
            port_reuse {
                a_dead_socket_that_is_still_used_never_joins_a_new_connection: beside_a_busy_dead_socket,
                an_idle_dead_socket_does_not_delay_a_new_connection: beside_an_idle_dead_socket,
                a_disconnected_socket_connects_and_upgrades_again: connect_again_after_a_disconnect,
                a_reset_socket_connects_and_upgrades_again: connect_again_after_a_reset,
                a_refused_socket_reaches_a_listener_that_listens_again: connect_again_after_a_refusal,
                a_self_connection_works_on_tcp: connect_to_itself,
            }
            queues {
                a_send_through_io_uring_keeps_its_order: send_between_writes,
                a_receive_through_a_copy_of_a_ring_gets_unread_bytes: receive_through_a_copy_of_the_ring,
                a_splice_through_io_uring_gets_unread_bytes: splice_from_a_socket,
                a_registered_socket_gets_unread_bytes: register_a_socket,
                sqpoll_keeps_the_process_on_tcp: with_a_polling_thread,
                a_registered_ring_keeps_the_process_on_tcp: through_a_registered_ring,
                io_uring_hears_every_byte_of_a_socket: sleep_on_a_socket,
                io_uring_hears_every_event_of_a_set: sleep_on_a_set,
                epoll_ctl_through_io_uring_stays_accelerated: change_a_set,
                a_batch_of_epoll_ctl_has_linuxs_results: change_a_set_in_one_batch,
                a_cancelled_epoll_ctl_has_no_effect: change_a_set_in_a_chain,
                after_a_close_through_io_uring_a_write_reaches_the_next_file: close_then_open,
                a_close_that_io_uring_refuses_loses_no_byte: close_in_vain,
                entries_that_are_not_submitted_yet_have_no_effect: queue_more_than_is_submitted,
                a_closed_ring_lets_go_of_its_files: close_a_ring,
                linux_aio_sees_unread_bytes_and_keeps_its_order: linux_aio,
            }
            tasks {
                a_thread_that_unshares_closes_only_its_own_sockets: a_thread_unshares_its_descriptors,
                close_range_that_unshares_closes_only_its_own_sockets: a_thread_closes_a_range_of_its_own,
                unsharing_with_one_thread_stays_accelerated: the_only_thread_unshares,
                a_bare_thread_uses_a_socket: share_memory_and_descriptors,
                a_task_with_the_same_memory_uses_a_socket: share_memory,
                a_task_with_the_same_descriptors_uses_a_socket: share_descriptors,
                pidfd_getfd_copies_a_socket: take_a_descriptor_from_itself,
            }
            lifetimes {
                a_connection_from_an_earlier_constructor_upgrades: use_an_early_connection,
                jemalloc_starts_when_loaded_first: jemalloc_first,
                jemalloc_starts_when_loaded_last: jemalloc_last,
                any_call_can_be_a_threads_first_act: a_threads_first_act,
                sockets_work_after_thread_locals_are_gone: after_thread_locals_are_gone,
                sockets_work_in_the_programs_destructor: in_a_destructor,
                sockets_work_on_a_small_stack: on_a_small_stack,
            }
            processes {
                bytes_read_during_exit_cause_no_reset: read_and_answer_during_exit,
                bytes_read_during_exit_with_no_answer_cause_no_reset: read_during_exit,
                a_vfork_child_closes_only_its_own_descriptors: close_in_vfork_child,
                a_cloned_childs_bytes_come_before_its_parents: write_from_cloned_child,
                an_earlier_fork_handler_does_not_deadlock_with_ours: fork_beside_an_earlier_handler,
                a_childs_close_leaves_its_parents_registration_alone: close_in_child_after_parent_modifies,
                a_peer_that_exits_without_closing_gives_end_of_file: write_just_after_the_peer_exits,
            }
            leftovers {
                lingering_for_ever_outlasts_unread_bytes: linger_for_ever,
                a_childs_look_at_a_nested_set_leaves_no_event: look_at_a_nest_in_a_child,
                a_deleted_registration_does_not_cross_a_fork: delete_then_fork,
            }
            replacing {
                dup2_of_the_same_connection_keeps_a_writers_order: with_the_same_connection,
                dup2_of_another_connection_keeps_a_writers_order: with_another_connection,
                dup2_of_another_file_keeps_a_writers_order: with_another_file,
                dup2_keeps_a_readers_order: read_while_replaced,
            }
            signals {
                a_jump_from_one_handler_spares_a_queued_signal: jump_past_a_queued_signal,
                a_waits_mask_decides_which_signals_interrupt_it: masks,
                a_signal_interrupts_a_wait_during_its_spin: during_the_spin,
                a_put_off_signal_keeps_its_information_and_flags: flags,
                real_time_signals_arrive_in_order: real_time_order,
            }
            inherited_filters {
                an_inherited_filter_that_kills_for_a_spare_call_keeps_the_ring: spare_calls,
                an_inherited_filter_that_kills_for_a_needed_call_leaves_tcp: needed_calls,
            }
            reapers {
                a_subreaper_sees_nothing_of_a_relay_that_it_starts: start_a_relay,
                a_subreapers_signalfd_shows_no_relay_that_it_starts: read_a_signalfd,
                a_subreaper_sees_nothing_of_a_forked_childs_relay: adopt_from_a_forked_child,
                a_subreaper_sees_nothing_of_a_vfork_childs_relay: adopt_from_a_vfork_child,
                a_subreaper_finds_its_own_orphans_beside_a_relay: wait_beside_a_relay,
                a_signal_that_a_child_shares_with_a_relay_names_the_child: share_a_signal_with_a_relay,
                sigtimedwait_gives_no_relays_signal: wait_for_the_signal,
                a_subreapers_next_program_sees_no_relay: exec_afterwards,
                relays_do_not_pile_up_as_zombies: never_wait_for_any_child,
                a_subreaper_that_ignores_sigchld_does_not_wait_for_a_relay: ignore_the_signal,
                process_1_sees_no_relay: be_process_1,
                the_exit_of_process_1_loses_no_relayed_bytes: exit_as_process_1,
            }
            lowered_limits {
                a_lower_limit_on_processes_costs_no_reset: lower_processes,
                a_lower_limit_on_fds_costs_no_reset: lower_fds,
                a_lower_limit_on_address_space_costs_no_reset: lower_address_space,
                opensshs_rlimit_sandbox_costs_no_reset: enter_opensshs_sandbox,
                other_lower_limits_cost_no_reset_or_signal: lower_other_limits,
                a_change_to_a_user_with_no_processes_costs_no_reset: change_user_under_a_limit,
                a_new_program_gets_unread_bytes_with_no_process_to_spare: exec_with_no_processes,
                a_passed_socket_has_its_unread_bytes_with_no_process_to_spare: pass_on_with_no_processes,
                the_last_process_is_the_programs: want_the_last_process,
                an_idle_relay_gives_its_process_to_the_program: want_a_relays_process,
                soft_limits_that_are_used_up_cost_no_reset: use_up_soft_limits,
                the_last_process_of_a_cgroup_is_the_programs: start_in_a_small_cgroup,
                a_limit_with_room_to_spare_keeps_the_ring: lower_with_room_to_spare,
            }
            passing_options {
                an_option_that_is_turned_off_gives_the_ring_back: off_again,
                an_option_that_is_still_on_keeps_tcp: one_of_two_off,
                a_passing_option_does_not_hide_a_listeners_filter: listeners_filter,
                questions_about_files_and_firewalls_keep_the_ring: questions,
            }
            socket_options {
                options_that_ordinary_programs_set_keep_the_ring: ordinary_options,
                a_connection_with_data_in_its_syn_upgrades: fast_open,
                the_new_form_of_a_timeout_is_obeyed: new_timeouts,
                a_call_that_linux_refuses_keeps_the_ring: refused_calls,
                tcp_inq_counts_ring_bytes: inq_counts,
                tcp_inq_is_inherited_and_counts_the_end_of_file: inq_at_the_end,
                a_peek_offset_applies_to_unread_bytes: peek_offset,
                a_zero_copy_receive_takes_unread_bytes: zero_copy_receive,
                repair_mode_shows_unread_bytes: repair_mode,
                timestamps_start_beside_unread_bytes: timestamps,
                signatures_and_filters_act_on_the_real_connection: packet_options,
                a_proxy_socket_has_the_programs_options: options_of_a_proxy,
                a_proxy_socket_shows_the_real_buffer_sizes: autotuned_buffers_of_a_proxy,
                privileged_options_outlast_a_proxy_socket: privileged_options_of_a_proxy,
                bad_buffers_discard_or_fault_as_on_linux: bad_buffers,
                each_read_flag_sees_unread_bytes: read_flags,
            }
            starting {
                unread_bytes_cross_each_form_of_exec: exec_forms,
                unread_bytes_cross_each_form_of_fork: fork_forms,
                unread_bytes_follow_a_chain_of_spawn_actions: spawn_with_several_actions,
                spawn_actions_serve_the_next_connection: reuse_actions_for_the_next_connection,
                a_failed_spawn_spares_the_holder: spawn_a_missing_program,
                close_range_marks_and_closefrom_closes: mark_a_range_then_close_it,
            }
            stepping {
                a_jump_at_any_instruction_of_a_call_loses_nothing: jump_at_each_step,
                a_cancellation_at_any_instruction_of_a_call_loses_nothing: cancel_at_each_step,
            }
            truncation {
                a_write_from_a_truncated_file_gives_efault: write_from_it,
                urgent_data_from_a_truncated_file_gives_efault: send_urgent_data_from_it,
                a_write_that_faults_part_way_sends_nothing: write_from_part_of_it,
                a_read_that_faults_part_way_takes_nothing: read_into_part_of_it,
                a_read_into_a_truncated_file_gives_efault_and_keeps_the_bytes: read_into_it,
                leftover_bytes_outlast_a_read_into_a_truncated_file: read_leftovers_into_it,
                a_file_may_be_truncated_during_a_write: write_while_it_is_truncated,
                a_programs_sigbus_handler_gets_only_its_own_faults: handle_its_own_faults,
                a_programs_own_sigbus_still_kills_it: die_of_its_own_faults,
            }
            unhooked {
                a_stream_reads_a_socket_that_dup2_puts_under_it: put_a_socket_under_a_stream,
                a_reopened_stream_writes_in_order_to_a_socket_put_under_it: put_a_socket_under_a_reopened_stream,
                a_socket_that_gets_a_streams_number_stays_on_tcp: connect_under_a_stream,
                a_socket_that_gets_a_closed_streams_number_upgrades: connect_after_streams_have_closed,
                the_eventfd_functions_reach_the_ring: write_counters,
                a_backtrace_reaches_a_socket_in_order: print_a_backtrace,
                closedir_closes_a_socket: close_under_a_folder,
                two_stdio_streams_share_a_socket: a_stream_each_way,
                a_wide_stream_gets_unread_bytes: a_wide_stream,
                a_writing_stream_leaves_input_to_read: a_writing_stream_leaves_input_to_read,
                freopen_closes_a_socket: reopen_a_stream,
                printf_reaches_a_socket_in_order: print_to_standard_output,
                aio_write_reaches_a_socket_in_order: write_asynchronously,
                lio_listio_reads_and_writes_in_order: read_and_write_in_one_list,
                a_raw_client_works_on_tcp: raw_client,
                a_raw_server_works_on_tcp: raw_server,
                raw_transfers_keep_a_socket_from_libc_on_tcp: raw_transfers_on_a_socket_from_libc,
            }
            unwinding {
                cancelling_a_waiting_thread_leaves_its_socket_usable: cancel_waits,
                jumping_out_of_a_wait_leaves_its_socket_usable: jump_out_of_waits,
                a_socket_upgrades_after_a_jump_out_of_its_wait: jump_out_before_the_upgrade,
                a_socket_upgrades_after_its_waiter_is_cancelled: cancel_before_the_upgrade,
                cancelling_a_blocked_send_leaves_its_socket_usable: cancel_a_blocked_send,
                only_cancellation_points_cancel_and_they_have_no_effect: cancel_calls_that_need_not_wait,
                disabled_cancellation_stays_disabled: leave_cancellation_disabled,
            }
            urgent_marks {
                a_read_stops_at_an_inline_mark: stop_at_an_inline_mark,
                a_read_that_finds_nothing_passes_the_mark: pass_the_mark,
                a_read_from_the_mark_fills_every_buffer: fill_every_buffer_past_the_mark,
                no_urgent_byte_is_lost_once_the_sender_has_left_its_rings: outlast_the_senders_rings,
                every_call_finds_a_superseded_urgent_byte_gone: make_each_call_first,
                the_program_sees_its_own_oob_inline: keep_the_programs_option,
                a_new_program_inherits_the_programs_own_oob_inline: leave_the_option_off_for_a_new_program,
            }
            vfork {
                unread_bytes_reach_a_vfork_childs_program: inherit_in_place,
                unread_bytes_reach_a_vfork_childs_program_through_a_copy: inherit_a_copy,
                unread_bytes_reach_a_vfork_childs_standard_input: inherit_as_input,
                an_uninterested_program_from_vfork_spares_the_parent: ignore_the_socket,
                a_program_from_vfork_ends_before_its_own_child: leave_a_grandchild,
            }
            waits {
                poll_takes_as_many_entries_as_the_limit_allows: poll_as_many_entries_as_the_limit_allows,
                waits_through_libcs_syscall_see_the_ring: wait_through_syscall,
                a_socket_that_is_registered_only_while_waiting_upgrades: register_only_while_waiting,
                a_thread_that_polls_for_a_hang_up_does_not_block_the_upgrade: upgrade_under_a_watchdog,
                a_signal_does_not_cost_a_writer_its_edge: write_on_edges_under_signals,
            }
        }
    };
}
