use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    One,
    Two,
}

pub const BOTH: [Http; 2] = [Http::One, Http::Two];

pub fn client<B: http_body::Body<Data: Send> + Send>(version: Http) -> Client<HttpConnector, B> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(version == Http::Two).build(connector)
}

pub struct Server {
    pub url: String,
    accepted: Arc<AtomicUsize>,
}

impl Server {
    pub fn connections(&self) -> usize {
        self.accepted.load(SeqCst)
    }

    pub fn request<B>(&self, method: Method, body: B) -> Request<B> {
        request(method, &self.url, body)
    }

    pub fn get(&self) -> Request<Body> {
        self.request(Method::GET, Body::empty())
    }
}

/// A loopback port that refuses connections until it is given to [`accept_on`].
pub fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/", socket.local_addr().unwrap());
    (socket, url)
}

/// Gives each connection, and its index, to `handle`.
pub fn accept<F: Future<Output = ()> + Send + 'static>(
    handle: impl Fn(usize, TcpStream) -> F + Send + 'static,
) -> Server {
    accept_on(closed_port().0, handle)
}

pub fn accept_on<F>(
    socket: TcpSocket,
    handle: impl Fn(usize, TcpStream) -> F + Send + 'static,
) -> Server
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener: TcpListener = socket.listen(1024).unwrap();
    let server = Server {
        url: format!("http://{}/", listener.local_addr().unwrap()),
        accepted: Arc::default(),
    };
    let accepted = server.accepted.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(handle(accepted.fetch_add(1, SeqCst), stream));
        }
    });
    server
}

/// Speaks HTTP/1.1 or HTTP/2 on one connection.
pub async fn speak<S>(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, service: S)
where
    S: tower::Service<Request<Incoming>, Response = Response<Body>, Error = BoxError, Future: Send>
        + Clone
        + Send
        + 'static,
{
    let service = hyper_util::service::TowerToHyperService::new(service);
    _ = auto::Builder::new(TokioExecutor::new())
        .serve_connection_with_upgrades(TokioIo::new(stream), service)
        .await;
}

/// Gives each request, and its index, to `handle`.
pub fn serve<F>(handle: impl Fn(usize, Request<Incoming>) -> F + Clone + Send + 'static) -> Server
where
    F: Future<Output = Result<Response<Body>, BoxError>> + Send + 'static,
{
    let requests = Arc::new(AtomicUsize::new(0));
    let service = service_fn(move |request| handle(requests.fetch_add(1, SeqCst), request));
    accept(move |_, stream| speak(stream, service.clone()))
}

impl Mock {
    /// Puts the script behind a real server.
    pub fn serve(&self) -> Server {
        self.serve_on(closed_port().0)
    }

    pub fn serve_on(&self, socket: TcpSocket) -> Server {
        let mock = self.clone();
        accept_on(socket, move |_, stream| speak(stream, mock.clone()))
    }
}

/// Reads up to and including `end`, or to the end of the stream.
pub async fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let mut read = Vec::new();
    while !read.ends_with(end.as_bytes())
        && let Ok(byte) = stream.read_u8().await
    {
        read.push(byte);
    }
    String::from_utf8(read).unwrap()
}
