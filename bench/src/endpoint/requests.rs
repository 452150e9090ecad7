//! The `tokio` workload: many connections in one runtime, each a task with one request in flight.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::{self, Runtime};
use tokio::task::JoinSet;

use super::connection::{StreamUsage, add_providers, stream_usage};
use super::latency::{histogram, percentiles};
use super::pattern::Pattern;
use super::plan::Plan;
use crate::metric::Metric;
use crate::sample::{Sample, Work};

const POISONED: &str = "a task has panicked";

/// The process is pinned to one core, so more threads could only take turns.
pub fn runtime() -> Result<Runtime> {
    let built = runtime::Builder::new_current_thread().enable_io().build();
    built.context("cannot start a tokio runtime")
}

pub async fn serve<Socket: AsyncConnection>(
    accept: impl AsyncFn() -> io::Result<Socket>,
    connections: u32,
    size: usize,
) -> Result<()> {
    let mut tasks = JoinSet::new();
    for _ in 0..connections {
        let socket = accept().await.context("cannot accept")?;
        tasks.spawn(echo(socket, size));
    }
    while let Some(ended) = tasks.join_next().await {
        ended??;
    }
    Ok(())
}

async fn echo(mut socket: impl AsyncConnection, size: usize) -> Result<()> {
    let mut request = vec![0; size];
    loop {
        let first = socket.read(&mut request).await.context("cannot receive")?;
        if first == 0 {
            return Ok(());
        }
        let rest = socket.read_exact(&mut request[first..]).await;
        rest.context("cannot receive the rest of a message")?;
        socket.write_all(&request).await.context("cannot send")?;
    }
}

/// Never empty, except while the clients are lent to their tasks.
pub struct Clients<Socket>(Vec<Client<Socket>>);

struct Client<Socket> {
    socket: Socket,
    pattern: Pattern,
    reply: Vec<u8>,
    /// No two connections share a message number, so a reply on the wrong connection is noticed.
    next_number: u64,
}

impl<Socket: AsyncConnection> Clients<Socket> {
    pub async fn connect(server: SocketAddr, connections: u32, size: usize) -> Result<Self> {
        let mut idle = Vec::new();
        for first_number in 0..connections.into() {
            idle.push(Client {
                socket: Socket::connect(server).await?,
                pattern: Pattern::new(size),
                reply: vec![0; size],
                next_number: first_number,
            });
        }
        Ok(Self(idle))
    }

    pub fn drive(mut self, runtime: &Runtime, plan: &Plan) -> Result<Sample> {
        let bytes_each = 2 * self.0[0].reply.len() as u64;
        let mut request_for = |duration| runtime.block_on(self.request_for(duration));
        let tcp_before = plan.wait_for_upgrade(|time| Ok(request_for(time)?.0 * bytes_each))?;
        let (untimed, _) = request_for(plan.warm_up())?;
        let (timed, figures) = request_for(plan.duration)?;

        let count = untimed + timed;
        let sample = Sample::new(figures, Work::Requests(count), Some(count * bytes_each));
        let sample = sample.with_tcp_bytes(plan.tcp_bytes_since(tcp_before)?);
        add_providers(sample, self.0.iter().filter_map(|it| it.socket.usage()))
    }

    /// Returns the number of requests, and their figures. The clock stops at the last reply.
    async fn request_for(&mut self, duration: Duration) -> Result<(u64, Vec<(Metric, f64)>)> {
        let times = Arc::new(Mutex::new(histogram()?));
        let stride = self.0.len() as u64;
        let started = Instant::now();
        let mut tasks: JoinSet<_> = mem::take(&mut self.0)
            .into_iter()
            .map(|client| client.request_until(started + duration, stride, Arc::clone(&times)))
            .collect();
        while let Some(ended) = tasks.join_next().await {
            self.0.push(ended??);
        }
        let seconds = started.elapsed().as_secs_f64();
        let times = times.lock().expect(POISONED);
        let mut figures = percentiles(&times);
        figures.push((Metric::RequestRate, times.len() as f64 / seconds));
        Ok((times.len(), figures))
    }
}

impl<Socket: AsyncConnection> Client<Socket> {
    async fn request_until(
        mut self,
        deadline: Instant,
        stride: u64,
        times: Arc<Mutex<Histogram<u64>>>,
    ) -> Result<Self> {
        let mut sent = Instant::now();
        loop {
            let number = self.next_number;
            let request = self.pattern.message(number);
            let written = self.socket.write_all(request).await;
            written.context("cannot send")?;
            let replied = self.socket.read_exact(&mut self.reply).await;
            let received = Instant::now();
            replied.context("cannot receive")?;
            ensure!(self.reply == request, "message {number} came back damaged");
            let time = (received - sent).as_nanos() as u64;
            times.lock().expect(POISONED).saturating_record(time);
            self.next_number += stride;
            if received >= deadline {
                return Ok(self);
            }
            sent = received;
        }
    }
}

/// The socket operations that this workload needs, for `tokio::net` and `rsocket::tokio`. Each
/// connection is made with `TCP_NODELAY`.
pub trait AsyncConnection: AsyncRead + AsyncWrite + Unpin + Send + Sized + 'static {
    /// Returns a function that accepts the next connection, and the port that it listens on.
    async fn listen(address: SocketAddr) -> io::Result<(impl AsyncFn() -> io::Result<Self>, u16)>;
    async fn connect(server: SocketAddr) -> io::Result<Self>;
    fn usage(&self) -> Option<StreamUsage>;
}

/// Gives both socket types the same implementation, so that the comparison stays fair.
macro_rules! async_connection {
    ($stream:ty, $listener:ty, $usage:expr) => {
        impl AsyncConnection for $stream {
            async fn listen(
                address: SocketAddr,
            ) -> io::Result<(impl AsyncFn() -> io::Result<Self>, u16)> {
                let listener = <$listener>::bind(address).await?;
                let port = listener.local_addr()?.port();
                let accept = async move || {
                    let (stream, _) = listener.accept().await?;
                    stream.set_nodelay(true)?;
                    Ok(stream)
                };
                Ok((accept, port))
            }

            async fn connect(server: SocketAddr) -> io::Result<Self> {
                let stream = <$stream>::connect(server).await?;
                stream.set_nodelay(true)?;
                Ok(stream)
            }

            fn usage(&self) -> Option<StreamUsage> {
                $usage(self)
            }
        }
    };
}

async_connection!(tokio::net::TcpStream, tokio::net::TcpListener, |_| None);
async_connection!(
    rsocket::tokio::Stream,
    rsocket::tokio::Listener,
    |stream: &Self| Some(stream_usage(stream.provider(), stream.counters()))
);

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use tokio::net::TcpStream;

    use super::*;
    use crate::endpoint::plan::tests::brief_plan;

    fn drive_briefly(server: SocketAddr, connections: u32) -> Result<Sample> {
        let runtime = runtime()?;
        let clients = runtime.block_on(Clients::<TcpStream>::connect(server, connections, 64))?;
        clients.drive(&runtime, &brief_plan(server.port()))
    }

    #[test]
    fn the_program_and_the_kernel_count_the_same_bytes_on_every_connection() {
        let runtime = runtime().unwrap();
        let mut address = SocketAddr::from(([127, 0, 0, 1], 0));
        let (accept, port) = runtime.block_on(TcpStream::listen(address)).unwrap();
        address.set_port(port);
        let server = thread::spawn(move || runtime.block_on(serve(accept, 5, 64)));
        let sample = drive_briefly(address, 5).unwrap();
        server.join().unwrap().unwrap();
        let bytes = sample.tcp.unwrap().bytes;
        assert_eq!(sample.payload_bytes, Some(bytes));
        assert_eq!(sample.work, Some(Work::Requests(bytes / 128)));
        // The rate leaves out the warm-up, in which each connection makes at least one request.
        let (metric, rate) = sample.figures[3];
        assert_eq!(metric, Metric::RequestRate);
        assert!(rate > 0.0 && rate * 0.01 <= (bytes / 128 - 5) as f64);
    }

    #[test]
    fn a_reply_on_the_wrong_connection_is_an_error() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            let ends = [(); 2].map(|()| listener.accept().unwrap().0);
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &ends[0], &mut &ends[1]));
                scope.spawn(|| io::copy(&mut &ends[1], &mut &ends[0]));
            });
        });
        let error = drive_briefly(address, 2).err().unwrap().to_string();
        assert!(error.ends_with("came back damaged"), "{error}");
    }
}
