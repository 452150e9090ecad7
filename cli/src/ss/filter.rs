//! The flags of `rsocket ss` that choose which sockets to show. A socket must pass every filter.

use rsocket_core::config::settings::{Ports, Programs};

use super::snapshot::Socket;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only listeners
    #[arg(long, short, conflicts_with_all = ["connected", "accelerated"])]
    listening: bool,
    /// Only connections
    #[arg(long)]
    connected: bool,
    /// Only connections that have rings
    #[arg(long)]
    accelerated: bool,
    /// Only sockets that have a reason for being on TCP
    #[arg(long)]
    on_tcp: bool,
    /// Only those with one of these reasons' codes
    #[arg(long, value_name = "CODES", value_delimiter = ',')]
    reason: Vec<String>,
    /// Only those of these processes
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only those of processes with these names as shown, listed as in RSOCKET_PROGRAMS
    #[arg(long, alias = "programs", value_name = "LIST", value_parser = Programs::parse, allow_hyphen_values = true)]
    program: Option<Programs>,
    /// Only those with these ports at either end, as in RSOCKET_PORTS
    #[arg(long, alias = "ports", value_name = "LIST", value_parser = Ports::parse, allow_hyphen_values = true)]
    port: Option<Ports>,
    /// Only those with one of these addresses at either end
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',')]
    address: Vec<std::net::IpAddr>,
}

impl Filter {
    pub fn passes(&self, socket: &Socket) -> bool {
        let ends = || [Some(socket.local), socket.peer].into_iter().flatten();
        let has_reason = |code: &String| {
            (socket.cause.as_ref()).is_some_and(|cause| cause.code.eq_ignore_ascii_case(code))
        };
        let holders = || socket.holders.iter();
        let names: Vec<_> = holders().map(|holder| holder.name.clone()).collect();
        let ports: Vec<_> = ends().map(|end| end.port()).collect();
        (!self.listening || socket.is_listener())
            && (!self.connected || !socket.is_listener())
            && (!self.accelerated || socket.provider.is_some() && !socket.is_listener())
            && (!self.on_tcp || socket.cause.is_some())
            && (self.reason.is_empty() || self.reason.iter().any(has_reason))
            && (self.pid.is_empty() || holders().any(|holder| self.pid.contains(&holder.pid)))
            && self.program.as_ref().is_none_or(|it| it.allows(&names))
            && self.port.as_ref().is_none_or(|it| it.allows(&ports))
            && (self.address.is_empty() || ends().any(|end| self.address.contains(&end.ip())))
    }
}
