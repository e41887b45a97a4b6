//! Pictures of what users feel: a blip, a rate limit and a failover.

use std::{error::Error, ops::Range};

use benches::quantile;
use plotters::prelude::*;

use crate::{
    contenders::Contender::*,
    replicas, vendors,
    world::{Answer, Hit, REFUSED, Run, World},
};

const COLORS: [RGBColor; 3] =
    [RGBColor(213, 94, 0), RGBColor(204, 121, 167), RGBColor(0, 114, 178)];

/// A title, the top of the axis, and what is measured in each second.
type Panel = (&'static str, f64, fn(&Run, Range<f64>) -> f64);

struct Picture<'a> {
    seconds: usize,
    faults: &'a [(Range<f64>, &'a str)],
    /// Ours is last, so that it is drawn on top.
    lines: &'a [(&'a str, Run)],
    panels: [Panel; 2],
}

fn attempts(run: &Run, second: Range<f64>, status: impl Fn(u16) -> bool) -> f64 {
    run.attempts.iter().filter(|attempt| second.contains(&attempt.0) && status(attempt.1)).count()
        as f64
}

fn success(run: &Run, second: Range<f64>) -> f64 {
    run.success(|call| second.contains(&call.at))
}

pub fn draw(folder: &str, seed: u64) -> Result<(), Box<dyn Error>> {
    const BLIPS: [(Range<f64>, &str); 2] = [(5.0..13.0, "8 s blip"), (25.0..50.0, "25 s outage")];
    let server = |mut hit: Hit<'_>| {
        hit.answer(if BLIPS.iter().any(|blip| blip.0.contains(&hit.at)) { 503 } else { 200 })
    };
    let lines = [("plain retrying", Tower), ("tower + TpsBudget", TowerTps), ("this crate", Ours)]
        .map(|(name, who)| (name, World::poisson(200.0, 65.0, seed).run(who.untimed(), server)));
    let panels: [Panel; 2] = [
        ("Failing attempts a second, for 200 calls a second", 1000.0, |run, second| {
            attempts(run, second, |status| status != 200)
        }),
        ("Calls that succeed in the end (%), by when they start", 115.0, success),
    ];
    Picture { seconds: 65, faults: &BLIPS, lines: &lines, panels }
        .save(&format!("{folder}/blip.svg"))?;

    let batch = vendors::USUAL;
    let lines = [
        ("plain retrying", Tower),
        ("this crate, by default", Ours),
        ("with throttle()", Throttled),
    ]
    .map(|(name, who)| {
        (name, World::batch(batch.calls, batch.workers, seed).run(who.untimed(), batch.server()))
    });
    let panels: [Panel; 2] = [
        ("Requests refused a second: 5000 calls into 100 a second", 400.0, |run, second| {
            attempts(run, second, |status| status == 429)
        }),
        ("Calls completed so far", 5500.0, |run, second| {
            attempts(run, 0.0..second.end, |status| status == 200)
        }),
    ];
    Picture { seconds: 60, faults: &[], lines: &lines, panels }
        .save(&format!("{folder}/rate-limit.svg"))?;

    const DOWN: [(Range<f64>, &str); 2] =
        [(5.0..15.0, "one of three is down"), (25.0..35.0, "two are down")];
    let server = |mut hit: Hit<'_>| {
        let down = DOWN[0].0.contains(&hit.at) && hit.host == "a.test"
            || DOWN[1].0.contains(&hit.at) && hit.host != "c.test";
        if down { Answer::new(REFUSED, 0.001) } else { hit.answer(200) }
    };
    let world = World::poisson(1000.0, 45.0, seed);
    let lines = [
        ("tower balance + retry", world.run(replicas::tower, server)),
        ("with endpoints()", world.run(replicas::ours, server)),
    ];
    let panels: [Panel; 2] = [
        ("99th percentile of the latency (ms), at 1000 calls a second", 2500.0, |run, second| {
            let calls = run.calls.iter().filter(|call| second.contains(&call.at));
            quantile(calls.map(|call| call.latency * 1000.0).collect(), 0.99)
        }),
        ("Calls that succeed (%)", 115.0, success),
    ];
    Picture { seconds: 45, faults: &DOWN, lines: &lines, panels }
        .save(&format!("{folder}/failover.svg"))
}

impl Picture<'_> {
    fn save(&self, path: &str) -> Result<(), Box<dyn Error>> {
        let root = SVGBackend::new(path, (900, 520)).into_drawing_area();
        root.fill(&WHITE)?;
        for (n, (area, (title, top, measure))) in
            root.split_evenly((2, 1)).iter().zip(self.panels).enumerate()
        {
            let mut chart = ChartBuilder::on(area)
                .caption(title, ("sans-serif", 20))
                .margin(12)
                .x_label_area_size(36)
                .y_label_area_size(44)
                .build_cartesian_2d(0.0..self.seconds as f64, 0.0..top)?;
            let whole = |value: &f64| format!("{value:.0}");
            let mut mesh = chart.configure_mesh();
            mesh.disable_mesh().label_style(("sans-serif", 15)).x_desc("seconds").y_labels(6);
            mesh.x_label_formatter(&whole).y_label_formatter(&whole).draw()?;
            for (fault, name) in self.faults {
                chart.draw_series([Rectangle::new(
                    [(fault.start, 0.0), (fault.end, top)],
                    BLACK.mix(0.07).filled(),
                )])?;
                chart.draw_series([Text::new(
                    name.to_string(),
                    (fault.start + 0.1, top * 0.98),
                    ("sans-serif", 15),
                )])?;
            }
            for ((name, run), color) in
                self.lines.iter().zip(&COLORS[COLORS.len() - self.lines.len()..])
            {
                let points = (0..self.seconds)
                    .map(|s| s as f64)
                    .map(|s| (s + 0.5, measure(run, s..s + 1.0)));
                let style = color.stroke_width(2);
                chart
                    .draw_series(LineSeries::new(points, style))?
                    .label(*name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            }
            if n == 0 {
                let mut labels = chart.configure_series_labels();
                labels
                    .position(SeriesLabelPosition::UpperRight)
                    .label_font(("sans-serif", 15))
                    .draw()?;
            }
        }
        Ok(root.present()?)
    }
}
