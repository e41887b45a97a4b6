//! Real hyper over links in memory, so that it can run on the paused clock.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use hyper::{body::Incoming, rt::ReadBufCursor};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};
use tower::util::BoxCloneSyncService;

use super::*;

pub type Piped<B> = Client<BoxCloneSyncService<http::Uri, Pipe, io::Error>, B>;

#[derive(Clone)]
pub struct Network {
    pub version: Http,
    pub bytes_per_second: u64,
    pub max_streams: u32,
    pub dialled: Arc<AtomicUsize>,
    /// The connections whose index is lower than this carry nothing any more.
    pub silent_below: Arc<AtomicUsize>,
}

impl Network {
    pub fn new(version: Http) -> Self {
        let (dialled, silent_below) = Default::default();
        Self { version, bytes_per_second: u64::MAX, max_streams: 10_000, dialled, silent_below }
    }

    pub fn client<B, S>(&self, server: S) -> Piped<B>
    where
        B: http_body::Body<Data: Send> + Send,
        S: tower::Service<
                Request<Incoming>,
                Response = Response<Body>,
                Error = BoxError,
                Future: Send,
            > + Clone
            + Send
            + Sync
            + 'static,
    {
        let network = self.clone();
        let connector = service_fn(move |_| {
            let ((client, near), (far, at_server)) = (duplex(64 << 10), duplex(64 << 10));
            let ((from_client, to_client), (from_server, to_server)) = (split(near), split(far));
            let index = network.dialled.fetch_add(1, SeqCst);
            tokio::spawn(network.clone().carry(index, from_client, to_server));
            tokio::spawn(network.clone().carry(index, from_server, to_client));
            let (mut builder, service) = (
                auto::Builder::new(TokioExecutor::new()),
                TowerToHyperService::new(server.clone()),
            );
            builder
                .http2()
                .max_concurrent_streams(network.max_streams)
                .max_pending_accept_reset_streams(None);
            tokio::spawn(async move {
                _ = builder.serve_connection(TokioIo::new(at_server), service).await
            });
            std::future::ready(Ok(Pipe(TokioIo::new(client))))
        });
        Client::builder(TokioExecutor::new())
            .http2_only(self.version == Http::Two)
            .http2_initial_max_send_streams(1)
            .pool_idle_timeout(None)
            .build(BoxCloneSyncService::new(connector))
    }

    async fn carry(
        self,
        index: usize,
        mut from: ReadHalf<DuplexStream>,
        mut to: WriteHalf<DuplexStream>,
    ) {
        let mut buffer = vec![0; 32 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer).await {
            if index < self.silent_below.load(SeqCst) {
                return std::future::pending().await;
            }
            if self.bytes_per_second < u64::MAX {
                sleep(Duration::from_secs_f64(len as f64 / self.bytes_per_second as f64)).await;
            }
            if to.write_all(&buffer[..len]).await.is_err() {
                break;
            }
        }
        _ = to.shutdown().await;
    }
}

pub struct Pipe(TokioIo<DuplexStream>);

impl Connection for Pipe {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl hyper::rt::Read for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl hyper::rt::Write for Pipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
