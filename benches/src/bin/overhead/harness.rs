//! Times calls by polling them directly, so that no scheduler is measured.

use std::{
    hint::black_box,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};

use benches::median;
use tower::Service;

const BATCH: usize = 64;

/// Runs one batch, and gives its nanoseconds per call.
pub type Contender<'a> = Box<dyn FnMut() -> f64 + Send + 'a>;

/// Counted like a task's waker, so that cloning it costs what it really does.
struct Task;

impl Wake for Task {
    fn wake(self: Arc<Self>) {}
    fn wake_by_ref(self: &Arc<Self>) {}
}

/// Times `call` on inputs that are made outside the timed part.
pub fn calls<'a, I, T, E: std::fmt::Debug, F: Future<Output = Result<T, E>>>(
    input: impl Fn() -> I + Send + 'a,
    mut call: impl FnMut(I, &mut Context<'_>) -> F + Send + 'a,
) -> Contender<'a> {
    let waker = Waker::from(Arc::new(Task));
    Box::new(move || {
        let (inputs, cx) =
            ((0..BATCH).map(|_| input()).collect::<Vec<_>>(), &mut Context::from_waker(&waker));
        let started = Instant::now();
        for input in inputs {
            let mut future = pin!(call(black_box(input), cx));
            loop {
                if let Poll::Ready(result) = black_box(future.as_mut()).poll(cx) {
                    break drop(black_box(result.unwrap()));
                }
            }
        }
        started.elapsed().as_nanos() as f64 / BATCH as f64
    })
}

pub fn service<'a, I, S>(input: impl Fn() -> I + Send + 'a, mut service: S) -> Contender<'a>
where
    S: Service<I, Error: std::fmt::Debug> + Send + 'a,
{
    calls(input, move |request, cx| {
        assert!(service.poll_ready(cx).is_ready());
        service.call(request)
    })
}

/// Each contender's median time, less that of the first, which is the bare service. They take turns
/// batch by batch, so that a noisy moment hits them all.
///
/// It is `None` if the command line asks for other rows than this `name`.
pub fn added(name: &str, mut contenders: Vec<Contender<'_>>) -> Option<Vec<f64>> {
    std::env::args().skip(1).all(|wanted| name.contains(&wanted)).then_some(())?;
    let (mut samples, started) = (vec![Vec::new(); contenders.len()], Instant::now());
    while started.elapsed().as_millis() < 700 || samples[0].len() < 15 {
        samples.iter_mut().zip(&mut contenders).for_each(|(samples, run)| samples.push(run()));
    }
    let medians: Vec<_> = samples.into_iter().map(median).collect();
    Some(medians[1..].iter().map(|time| time - medians[0]).collect())
}

/// Runs two contenders at once, on two threads.
pub fn two_threads<'a>((mut a, mut b): (Contender<'a>, Contender<'a>)) -> Contender<'a> {
    let runtime = tokio::runtime::Handle::current();
    Box::new(move || {
        let run = |contender: &mut Contender<'_>| {
            let _context = runtime.enter();
            median((0..300).map(|_| contender()).collect())
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| run(&mut b));
            f64::midpoint(run(&mut a), other.join().unwrap())
        })
    })
}

/// Pending on its first poll, as a real client is.
pub async fn pending_once() {
    let mut polled = false;
    std::future::poll_fn(|_| {
        if std::mem::replace(&mut polled, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
