//! Real servers and programs, and a link that breaks.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use aws_sdk_s3::config::{BehaviorVersion, Config, Credentials, Region};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    time::sleep,
};

pub fn var(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run these tests with .ci/servers"))
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// Passes on this many bytes of the server's reply, and closes.
    CutAfter(u64),
    /// Answers in the server's place.
    Reply(&'static str),
}

pub const HEALTHY: Fault = Fault::CutAfter(u64::MAX);

/// A loopback link to `port`. `fault` hears of each connection, counted from 0.
pub async fn link(port: u16, mut fault: impl FnMut(usize) -> Fault + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for n in 0..1000 {
            let (mut client, fault) = (listener.accept().await.unwrap().0, fault(n));
            tokio::spawn(async move {
                match fault {
                    Fault::Reply(reply) => {
                        _ = client.read(&mut [0; 65_536]).await;
                        _ = client.write_all(reply.as_bytes()).await;
                        _ = copy(&mut client, &mut tokio::io::sink()).await;
                    }
                    Fault::CutAfter(bytes) => {
                        let Ok(server) = TcpStream::connect(("127.0.0.1", port)).await else {
                            return;
                        };
                        let (from_server, mut to_server) = server.into_split();
                        let ((mut from_client, mut to_client), mut from_server) =
                            (client.split(), from_server.take(bytes));
                        tokio::select! {
                            _ = copy(&mut from_client, &mut to_server) => {}
                            _ = copy(&mut from_server, &mut to_client) => {}
                        }
                    }
                }
            });
        }
    });
    url
}

pub fn s3_port() -> u16 {
    var("S3_PORT").parse().unwrap()
}

pub fn s3_client(endpoint: String) -> aws_sdk_s3::Client {
    recipes::s3::client(
        Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .credentials_provider(Credentials::new("dummy", "dummy", None, None, "test"))
            .region(Region::new("us-east-1"))
            .endpoint_url(endpoint)
            .force_path_style(true),
    )
}

pub fn example(name: &str) -> Command {
    let mut command = Command::new(Path::new(&var("EXAMPLES")).join(name));
    command.kill_on_drop(true).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn reqwest() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().retry(reqwest::retry::never()).build().unwrap()
}

pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rand::fill(&mut bytes[..]);
    bytes
}

/// One nginx process, with a folder of its own.
pub struct Nginx {
    pub port: u16,
    folder: tempfile::TempDir,
    process: Option<Child>,
}

impl Nginx {
    /// `directives` go into its `http` block.
    pub async fn new(directives: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap().port();
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let root = folder.path().display();
        let config = format!(
            "daemon off; master_process off; pid {root}/pid; events {{}}
             http {{ access_log {root}/log; {directives} server {{ listen 127.0.0.1:{port}; root {root}; }} }}"
        );
        fs::write(folder.path().join("nginx.conf"), config).unwrap();
        fs::write(folder.path().join("hello"), "hello").unwrap();
        let mut nginx = Self { port, folder, process: None };
        nginx.start().await;
        nginx
    }

    pub async fn start(&mut self) {
        let file = |name| self.folder.path().join(name);
        let mut command = Command::new("nginx");
        command.arg("-c").arg(file("nginx.conf")).arg("-e").arg(file("errors")).kill_on_drop(true);
        self.process = Some(command.spawn().unwrap());
        for _ in 0..500 {
            if TcpStream::connect(("127.0.0.1", self.port)).await.is_ok() {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
        panic!("nginx did not start");
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/{path}", self.port)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// How many requests it has answered with `status`.
    pub fn answered(&self, status: u16) -> usize {
        fs::read_to_string(self.file("log")).unwrap().matches(&format!("\" {status} ")).count()
    }
}

/// Writes a random file, with this many seconds as its age, and gives its bytes.
pub fn publish(path: &Path, len: usize, age: u64) -> Vec<u8> {
    let (draft, bytes) = (path.with_extension("new"), random_bytes(len));
    fs::write(&draft, &bytes).unwrap();
    fs::File::open(&draft)
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(age))
        .unwrap();
    fs::rename(draft, path).unwrap();
    bytes
}
