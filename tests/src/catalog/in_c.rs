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
            processes {
                bytes_read_during_exit_cause_no_reset: read_and_answer_during_exit,
                a_vfork_child_closes_only_its_own_descriptors: close_in_vfork_child,
                a_cloned_childs_bytes_come_before_its_parents: write_from_cloned_child,
                an_earlier_fork_handler_does_not_deadlock_with_ours: fork_beside_an_earlier_handler,
                a_childs_close_leaves_its_parents_registration_alone: close_in_child_after_parent_modifies,
                a_peer_that_exits_without_closing_gives_end_of_file: write_just_after_the_peer_exits,
            }
            signals {
                a_waits_mask_decides_which_signals_interrupt_it: masks,
                a_signal_interrupts_a_wait_during_its_spin: during_the_spin,
                a_put_off_signal_keeps_its_information_and_flags: flags,
            }
            unwinding {
                cancelling_a_waiting_thread_leaves_its_socket_usable: cancel_waits,
                jumping_out_of_a_wait_leaves_its_socket_usable: jump_out_of_waits,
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
