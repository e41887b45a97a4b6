//! Simulated traffic and servers. Times are in seconds.

use std::{
    io,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{maybe_done, poll_immediate};
use http::{Request, Response, request::Builder};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

pub type Req = Request<String>;
pub type Res = Response<String>;
pub type Client = BoxCloneSyncService<Req, Res, BoxError>;

/// In place of a status: the connection is refused.
pub const REFUSED: u16 = 0;

#[derive(Clone, Copy, Debug)]
pub enum Load {
    /// An open loop: calls arrive at random, whatever becomes of the earlier ones.
    Poisson { rate: f64, seconds: f64 },
    /// A closed loop: each worker makes its next call when its last has ended.
    Batch { calls: usize, workers: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct World {
    pub load: Load,
    pub clients: usize,
    /// On tokio's paused clock, or else on the real one.
    pub paused: bool,
    pub seed: u64,
    /// The head of each call's request, by the call's number.
    pub head: fn(usize) -> Builder,
    /// Callers drop a call that has taken this long.
    pub leave_after: Option<f64>,
    /// One call in so many is polled once, and then not for so long.
    pub idle: Option<(usize, f64)>,
}

/// What a server is asked.
pub struct Hit<'a> {
    pub at: f64,
    pub call: usize,
    pub first_try: bool,
    pub host: &'a str,
    pub request: &'a Req,
    pub rng: &'a mut SmallRng,
}

#[derive(Clone, Default)]
pub struct Answer {
    pub status: u16,
    pub latency: f64,
    pub headers: Vec<(&'static str, String)>,
}

impl Answer {
    pub fn new(status: u16, latency: f64) -> Self {
        Self { status, latency, ..Self::default() }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    async fn send(self) -> Result<Res, BoxError> {
        sleep(Duration::from_secs_f64(self.latency)).await;
        if self.status == REFUSED {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        let response = Response::builder().status(self.status);
        let response =
            self.headers.into_iter().fold(response, |head, (name, value)| head.header(name, value));
        Ok(response.body(String::new())?)
    }
}

impl Hit<'_> {
    /// An answer after the usual 10 to 30 ms.
    pub fn answer(&mut self, status: u16) -> Answer {
        self.answer_in(status, 0.02)
    }

    /// An answer after `latency`, give or take a half.
    pub fn answer_in(&mut self, status: u16, latency: f64) -> Answer {
        Answer::new(status, latency * self.rng.random_range(0.5..1.5))
    }
}

/// A server with a queue, which takes `rate` requests a second and stops from 10 s to 20 s.
pub fn stalling(rate: f64) -> impl FnMut(Hit<'_>) -> Answer + Send + 'static {
    let mut free_at = 0.0;
    move |hit| {
        free_at = hit.at.max(free_at) + 1.0 / rate;
        if (10.0..20.0).contains(&free_at) {
            free_at = 20.0;
        }
        Answer::new(200, free_at - hit.at)
    }
}

/// A pool of workers, which finish a job even if its client has left.
pub fn pool(workers: usize, job: f64) -> impl FnMut(Hit<'_>) -> Answer + Send + 'static {
    let mut free_at = vec![0.0f64; workers];
    move |hit| {
        let worker = free_at.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
        *worker = worker.max(hit.at) + job;
        Answer::new(200, *worker - hit.at)
    }
}

/// A server's token bucket.
pub struct Bucket {
    rate: f64,
    burst: f64,
    tokens: f64,
    last: f64,
}

impl Bucket {
    pub fn new(rate: f64, burst: f64) -> Self {
        Self { rate, burst, tokens: burst, last: 0.0 }
    }

    pub fn admits(&mut self, at: f64) -> bool {
        (self.tokens, self.last) =
            ((self.tokens + (at - self.last) * self.rate).min(self.burst), at);
        let admitted = self.tokens >= 1.0;
        self.tokens -= f64::from(u8::from(admitted));
        admitted
    }
}

#[derive(Clone, Default)]
pub struct Call {
    pub id: usize,
    pub at: f64,
    pub latency: f64,
    pub attempts: u32,
    pub succeeded: bool,
}

#[derive(Default)]
pub struct Run {
    pub calls: Vec<Call>,
    /// When each attempt reached the server, and its status.
    pub attempts: Vec<(f64, u16)>,
}

/// Seeded randomness that tasks share.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<SmallRng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(SmallRng::seed_from_u64(seed))))
    }

    pub fn roll<T>(&self, roll: impl FnOnce(&mut SmallRng) -> T) -> T {
        roll(&mut self.0.lock().unwrap())
    }
}

impl World {
    pub fn new(load: Load, seed: u64) -> Self {
        let head = |_| Request::get("http://a.test/");
        Self { load, clients: 1, paused: true, seed, head, leave_after: None, idle: None }
    }

    pub fn poisson(rate: f64, seconds: f64, seed: u64) -> Self {
        Self::new(Load::Poisson { rate, seconds }, seed)
    }

    pub fn batch(calls: usize, workers: usize, seed: u64) -> Self {
        Self::new(Load::Batch { calls, workers }, seed)
    }

    /// `wrap` makes each client from the server and a seed. `server` answers each attempt.
    pub fn run(
        &self,
        wrap: impl Fn(Client, u64) -> Client,
        server: impl FnMut(Hit<'_>) -> Answer + Send + 'static,
    ) -> Run {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(self.paused).build().unwrap().block_on(async {
            let (run, started) = (Arc::new(Mutex::new(Run::default())), Instant::now());
            let (log, dice, server) =
                (run.clone(), Dice::new(!self.seed), Arc::new(Mutex::new(server)));
            let server = Client::new(service_fn(move |request: Req| {
                let (mut run, at) = (log.lock().unwrap(), started.elapsed().as_secs_f64());
                let (call, host) =
                    (request.body().parse::<usize>().unwrap(), request.uri().host().unwrap());
                run.calls[call].attempts += 1;
                let first_try = run.calls[call].attempts == 1;
                let answer = dice.roll(|rng| {
                    server.lock().unwrap()(Hit {
                        at,
                        call,
                        first_try,
                        host,
                        request: &request,
                        rng,
                    })
                });
                run.attempts.push((at, answer.status));
                answer.send()
            }));
            let clients: Vec<_> = (0..self.clients as u64)
                .map(|n| wrap(server.clone(), self.seed * 1000 + n))
                .collect();
            let (dice, mut tasks) = (Dice::new(self.seed ^ 0x5eed), tokio::task::JoinSet::new());
            match self.load {
                Load::Poisson { rate, seconds } => {
                    let next = |at: &f64| {
                        Some(at - dice.roll(|rng| (1.0 - rng.random::<f64>()).ln()) / rate)
                    };
                    for at in std::iter::successors(Some(0.0), next).take_while(|at| *at < seconds)
                    {
                        sleep_until(started + Duration::from_secs_f64(at)).await;
                        let client = &clients[dice.roll(|rng| rng.random_range(0..self.clients))];
                        tasks.spawn(call(*self, client, &run, started));
                    }
                }
                Load::Batch { calls, workers } => {
                    for client in clients.into_iter().cycle().take(workers) {
                        let (world, run) = (*self, run.clone());
                        tasks.spawn(async move {
                            while run.lock().unwrap().calls.len() < calls {
                                call(world, &client, &run, started).await;
                            }
                        });
                    }
                }
            }
            tasks.join_all().await;
            std::mem::take(&mut *run.lock().unwrap())
        })
    }
}

fn call(
    world: World,
    client: &Client,
    run: &Arc<Mutex<Run>>,
    started: Instant,
) -> impl Future<Output = ()> + use<> {
    let (client, run, sent) = (client.clone(), run.clone(), Instant::now());
    let id = run.lock().unwrap().calls.len();
    run.lock().unwrap().calls.push(Call {
        id,
        at: (sent - started).as_secs_f64(),
        ..Call::default()
    });
    async move {
        let request = (world.head)(id).body(id.to_string()).unwrap();
        let mut sending = pin!(maybe_done(client.oneshot(request)));
        if let Some((_, seconds)) = world.idle.filter(|(every, _)| id % every == every - 1) {
            _ = poll_immediate(sending.as_mut()).await;
            sleep(Duration::from_secs_f64(seconds)).await;
        }
        match world.leave_after {
            Some(seconds) => _ = timeout(Duration::from_secs_f64(seconds), sending.as_mut()).await,
            None => sending.as_mut().await,
        }
        let response = sending.take_output().and_then(Result::ok);
        let succeeded = response.is_some_and(|response| response.status() == 200);
        let call = &mut run.lock().unwrap().calls[id];
        (call.succeeded, call.latency) = (succeeded, sent.elapsed().as_secs_f64());
    }
}

impl Run {
    pub fn load(&self) -> f64 {
        self.attempts.len() as f64 / self.calls.len() as f64
    }

    /// The percentage that succeeded, of the calls that `among` picks.
    pub fn success(&self, among: impl Fn(&Call) -> bool) -> f64 {
        let picked: Vec<_> = self.calls.iter().filter(|call| among(call)).collect();
        100.0 * picked.iter().filter(|call| call.succeeded).count() as f64 / picked.len() as f64
    }

    pub fn lost(&self) -> f64 {
        self.calls.iter().filter(|call| !call.succeeded).count() as f64
    }

    /// How many attempts got `status`.
    pub fn count(&self, status: u16) -> f64 {
        self.attempts.iter().filter(|attempt| attempt.1 == status).count() as f64
    }

    /// When the last call ended.
    pub fn duration(&self) -> f64 {
        self.calls.iter().map(|call| call.at + call.latency).fold(0.0, f64::max)
    }
}
