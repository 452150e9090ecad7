//! `rsetsockopt`, `rgetsockopt` and `rfcntl`. An rsocket's placeholder (see `table`) checks and stores the ordinary options.

mod rdma;

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::*;
use rsocket_core::engine::api::{SharedSocket, SocketState};
use rsocket_core::engine::native::{Error, Result};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};

use crate::arguments::{OutParameter, int_value, items};
use crate::boundary::{call, checked, log_cause};
use crate::table::{Rsocket, StoredOption, with_socket};

const SOL_RDMA: c_int = 0x10000;

// The first byte of a `tcp_info`.
const ESTABLISHED: u8 = 1;
const LISTEN: u8 = 10;

/// The options that we heed, and those that a program loses nothing by. Any other is refused, since
/// one that filters, signs or encrypts must not seem to work.
fn is_settable(option: (c_int, c_int)) -> bool {
    matches!(
        option,
        (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO | SO_LINGER)
            | (SOL_SOCKET, SO_RCVBUF | SO_SNDBUF | SO_REUSEADDR)
            | (SOL_SOCKET, SO_KEEPALIVE | SO_OOBINLINE | SO_PRIORITY)
            | (IPPROTO_TCP, TCP_KEEPCNT | TCP_KEEPIDLE | TCP_KEEPINTVL)
            | (IPPROTO_TCP, TCP_CORK | TCP_NODELAY | TCP_QUICKACK)
            | (IPPROTO_TCP, TCP_CONGESTION | TCP_MAXSEG | TCP_USER_TIMEOUT)
            | (IPPROTO_IP, IP_TOS)
            | (IPPROTO_IPV6, IPV6_TCLASS | IPV6_V6ONLY)
    )
}

/// No settable option reads more, and none that the kernel reports is longer.
const LONGEST_VALUE: usize = 512;

/// Doubles the size that is asked for, as the kernel and librdmacm do.
fn buffer_size(value: &[u8]) -> Result<usize> {
    Ok((int_value(value)? as u32 as usize).saturating_mul(2))
}

/// Has the placeholder check and store an option, and then gives it to the socket.
fn apply(setting: &StoredOption, placeholder: BorrowedFd, state: &mut SocketState) -> Result<()> {
    let ((level, name), fd) = (setting.option, placeholder.as_raw_fd());
    let (start, length) = (setting.value.as_ptr(), setting.value.len() as socklen_t);
    // SAFETY: the kernel reads at most the value.
    checked(unsafe { setsockopt(fd, level, name, start.cast(), length) })?;

    let (may_resize, options) = (state.is_idle() || state.is_listening(), &mut state.options);
    let timeout = |which| sockopt::socket_timeout(placeholder, which);
    match setting.option {
        (SOL_SOCKET, SO_RCVTIMEO) => options.read_timeout = timeout(Timeout::Recv)?,
        (SOL_SOCKET, SO_SNDTIMEO) => options.write_timeout = timeout(Timeout::Send)?,
        (SOL_SOCKET, SO_REUSEADDR) => options.id.reuses_address = int_value(&setting.value)? != 0,
        (SOL_SOCKET, SO_LINGER) => {
            let linger = sockopt::socket_linger(placeholder)?;
            state.set_resets_on_close(linger.is_some_and(|time| time.is_zero()));
        }
        (SOL_SOCKET, SO_RCVBUF) if may_resize => {
            options.set_receive_ring(buffer_size(&setting.value)?);
        }
        (SOL_SOCKET, SO_SNDBUF) if may_resize => {
            options.set_send_buffer(buffer_size(&setting.value)?);
        }
        (IPPROTO_IP, IP_TOS) => options.id.type_of_service = Some(sockopt::ip_tos(placeholder)?),
        (IPPROTO_IPV6, IPV6_TCLASS) => {
            options.id.type_of_service = Some(sockopt::ipv6_tclass(placeholder)? as u8);
        }
        (IPPROTO_IPV6, IPV6_V6ONLY) => options.id.is_ipv6_only = int_value(&setting.value)? != 0,
        _ => {}
    }
    Ok(())
}

fn set(socket: &Rsocket, option @ (level, name): (c_int, c_int), value: &[u8]) -> Result<()> {
    let (mut state, mut extras) = socket.lock_with_extras()?;
    if level == SOL_RDMA {
        return rdma::set(&mut state, name, value);
    }
    if !is_settable(option) {
        let cause = format_args!("option {name} of level {level} is not offered");
        return Err(Error::caused(Errno::NOPROTOOPT, cause));
    }
    if option == (IPPROTO_IPV6, IPV6_V6ONLY) && state.addresses().0.is_some() {
        return Err(Errno::INVAL.into());
    }
    let value = value[..value.len().min(LONGEST_VALUE)].into();
    let setting = StoredOption { option, value };
    apply(&setting, socket.placeholder(), &mut state)?;
    extras.settings.retain(|earlier| earlier.option != option);
    extras.settings.push(setting);
    Ok(())
}

/// Gives a connection its listener's options, even those set while it was in the backlog.
pub fn inherit_options(
    listener: &Rsocket,
    connection: &SharedSocket,
    placeholder: BorrowedFd<'_>,
) -> Result<()> {
    let settings = listener.lock_with_extras()?.1.settings.clone();
    let mut state = connection.lock()?;
    for setting in &settings {
        // No option is worth a lost connection.
        let _ = apply(setting, placeholder, &mut state);
    }
    Ok(())
}

fn get(socket: &Rsocket, (level, name): (c_int, c_int), answer: OutParameter<'_>) -> Result<()> {
    let mut state = socket.handle.lock()?;
    let number = match (level, name) {
        (SOL_RDMA, _) => return rdma::get(&state, name, answer),
        (SOL_SOCKET, SO_ACCEPTCONN) => state.is_listening().into(),
        (SOL_SOCKET, SO_RCVBUF) => state.options.params.geometry.bytes() as c_int,
        (SOL_SOCKET, SO_SNDBUF) => state.options.params.send_buffer as c_int,
        (SOL_SOCKET, SO_ERROR) => {
            let error = state.take_error();
            drop(state);
            (error.inspect(|error| log_cause("SO_ERROR", error)))
                .map_or(0, |error| error.errno().raw_os_error())
        }
        _ => {
            let (fd, mut value) = (socket.placeholder().as_raw_fd(), [0; LONGEST_VALUE]);
            let mut length = answer.room.len().min(LONGEST_VALUE) as socklen_t;
            // SAFETY: the kernel writes at most `length` bytes.
            checked(unsafe {
                getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut length)
            })?;
            match (level, name) {
                (IPPROTO_TCP, TCP_INFO) if state.is_listening() => value[0] = LISTEN,
                (IPPROTO_TCP, TCP_INFO) if state.peer_address().is_ok() => value[0] = ESTABLISHED,
                _ => {}
            }
            answer.write(&value[..LONGEST_VALUE.min(length as usize)]);
            return Ok(());
        }
    };
    answer.write(&number.to_ne_bytes());
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    let set = |socket: &Rsocket| {
        let length = c_int::try_from(length).map_err(|_| Errno::INVAL)?;
        // SAFETY: the caller's promise.
        let value = unsafe { items(value.cast(), length as usize) }?;
        set(socket, (level, name), value)
    };
    call("rsetsockopt", || with_socket(fd, set).map(|()| 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: *mut socklen_t,
) -> c_int {
    let get = |socket: &Rsocket| {
        // SAFETY: the caller's promise.
        let answer = unsafe { OutParameter::new(value, length) }?;
        get(socket, (level, name), answer)
    };
    call("rgetsockopt", || with_socket(fd, get).map(|()| 0))
}

/// `rfcntl` is variadic in C. On x86-64 and AArch64 Linux, an `int` arrives in the same place either way.
#[unsafe(no_mangle)]
extern "C" fn rfcntl(fd: c_int, command: c_int, argument: c_int) -> c_int {
    let control = |socket: &Rsocket| {
        if ![F_GETFL, F_SETFL, F_GETFD, F_SETFD].contains(&command) {
            let cause = format_args!("command {command} is not offered");
            return Err(Error::caused(Errno::OPNOTSUPP, cause));
        }
        let mut state = socket.handle.lock()?;
        // SAFETY: these commands take and give plain numbers.
        let result = checked(unsafe { fcntl(fd, command, argument) })?;
        if command == F_SETFL {
            state.options.is_nonblocking = argument & O_NONBLOCK != 0;
        }
        Ok(result)
    };
    call("rfcntl", || with_socket(fd, control))
}
