//! Simulated traffic and servers, on tokio's paused clock. Times are in seconds.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use benches::secs;
use http::{Request, Response};
use rand::{RngExt, rngs::SmallRng};
use rand_distr::Exp;
use tokio::time::{Instant, sleep, sleep_until};
use tower::{ServiceExt, service_fn};

use crate::contenders::{Client, Contender, Dice, Req};

pub enum Arrivals {
    Poisson { rate: f64, seconds: f64 },
    AtOnce(usize),
}

pub struct World {
    pub arrivals: Arrivals,
    pub clients: usize,
    pub timeout: Duration,
    pub seed: u64,
}

/// What a server is asked.
pub struct Hit<'a> {
    pub at: f64,
    pub first_try: bool,
    pub rng: &'a mut SmallRng,
}

impl Hit<'_> {
    /// An answer after the usual 10 to 30 ms.
    pub fn answer(&mut self, status: u16) -> (u16, f64) {
        (status, self.rng.random_range(0.010..0.030))
    }
}

#[derive(Clone, Default)]
pub struct Call {
    pub at: f64,
    pub latency: f64,
    pub attempts: u32,
    pub first_try_failed: bool,
    pub succeeded: bool,
}

#[derive(Default)]
pub struct Run {
    pub calls: Vec<Call>,
    /// When each attempt reached the server.
    pub attempts: Vec<f64>,
}

impl World {
    pub fn poisson(rate: f64, seconds: f64, seed: u64) -> Self {
        Self { arrivals: Arrivals::Poisson { rate, seconds }, clients: 1, timeout: secs(10), seed }
    }

    pub fn at_once(calls: usize, seed: u64) -> Self {
        Self { arrivals: Arrivals::AtOnce(calls), ..Self::poisson(0.0, 0.0, seed) }
    }

    /// `server` gives each attempt's status and latency.
    pub fn run(
        &self,
        contender: Contender,
        server: impl FnMut(Hit<'_>) -> (u16, f64) + Send + 'static,
    ) -> Run {
        self.run_with(
            |server, n| contender.wrap(server, self.timeout, self.seed * 1000 + n),
            server,
        )
    }

    pub fn run_with(
        &self,
        wrap: impl Fn(Client, u64) -> Client,
        server: impl FnMut(Hit<'_>) -> (u16, f64) + Send + 'static,
    ) -> Run {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(async {
            let (run, started) = (Arc::new(Mutex::new(Run::default())), Instant::now());
            let (log, dice, server) =
                (run.clone(), Dice::new(!self.seed), Arc::new(Mutex::new(server)));
            let server = Client::new(service_fn(move |request: Req| {
                let (mut run, at) = (log.lock().unwrap(), started.elapsed().as_secs_f64());
                run.attempts.push(at);
                let call = &mut run.calls[*request.extensions().get::<usize>().unwrap()];
                call.attempts += 1;
                let (status, latency) = dice.roll(|rng| {
                    server.lock().unwrap()(Hit { at, first_try: call.attempts == 1, rng })
                });
                call.first_try_failed |= status != 200;
                async move {
                    sleep(Duration::from_secs_f64(latency)).await;
                    let response = Response::builder().status(status);
                    Ok(if status == 429 { response.header("retry-after", 1) } else { response }
                        .body(String::new())?)
                }
            }));
            let clients: Vec<_> =
                (0..self.clients as u64).map(|n| wrap(server.clone(), n)).collect();

            let (dice, mut tasks) = (Dice::new(self.seed ^ 0x5eed), tokio::task::JoinSet::new());
            for (id, at) in self.times(&dice).into_iter().enumerate() {
                sleep_until(started + Duration::from_secs_f64(at)).await;
                run.lock().unwrap().calls.push(Call { at, ..Call::default() });
                let request =
                    Request::get("http://api.test/").extension(id).body(String::new()).unwrap();
                let (client, run) = (
                    clients[dice.roll(|rng| rng.random_range(0..self.clients))].clone(),
                    run.clone(),
                );
                tasks.spawn(async move {
                    let sent = Instant::now();
                    let succeeded = client
                        .oneshot(request)
                        .await
                        .is_ok_and(|response| response.status() == 200);
                    let call = &mut run.lock().unwrap().calls[id];
                    (call.succeeded, call.latency) = (succeeded, sent.elapsed().as_secs_f64());
                });
            }
            tasks.join_all().await;
            std::mem::take(&mut *run.lock().unwrap())
        })
    }

    fn times(&self, dice: &Dice) -> Vec<f64> {
        match self.arrivals {
            Arrivals::AtOnce(calls) => vec![0.0; calls],
            Arrivals::Poisson { rate, seconds } => {
                let next =
                    |at: &f64| Some(at + dice.roll(|rng| rng.sample(Exp::new(rate).unwrap())));
                std::iter::successors(Some(0.0), next).take_while(|at| *at < seconds).collect()
            }
        }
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
}
