//! The README's picture: load and success through a blip and an outage.

use std::{error::Error, ops::Range};

use plotters::prelude::*;

use crate::{
    contenders::Contender::{self, *},
    world::{Run, World},
};

const RATE: f64 = 200.0;
const SECONDS: usize = 50;
const FAULTS: [(Range<f64>, &str); 2] = [(5.0..8.0, "3 s blip"), (20.0..40.0, "20 s outage")];
const LINES: [(Contender, RGBColor, u32); 4] = [
    (Tower, RGBColor(213, 94, 0), 2),
    (TowerTps, RGBColor(230, 159, 0), 2),
    (ResilienceBucket, RGBColor(204, 121, 167), 2),
    (Ours, RGBColor(0, 114, 178), 3),
];

type Measure<'a> = &'a dyn Fn(&Run, Range<f64>) -> f64;

pub fn draw(path: &str, seed: u64) -> Result<(), Box<dyn Error>> {
    let runs = LINES.map(|(contender, ..)| {
        World::poisson(RATE, SECONDS as f64, seed).run(contender, |mut hit| {
            hit.answer(if FAULTS.iter().any(|(fault, _)| fault.contains(&hit.at)) {
                503
            } else {
                200
            })
        })
    });
    let load = |run: &Run, second: Range<f64>| {
        run.attempts.iter().filter(|at| second.contains(at)).count() as f64
    };
    let success = |run: &Run, second: Range<f64>| run.success(|call| second.contains(&call.at));
    let panels: [(_, _, Measure<'_>); 2] = [
        ("Attempts a second at the server, for 200 calls a second", 1000.0, &load),
        ("Calls that succeed in the end (%), by when they start", 115.0, &success),
    ];

    let root = SVGBackend::new(path, (900, 560)).into_drawing_area();
    root.fill(&WHITE)?;
    for (n, (area, (title, top, measure))) in
        root.split_evenly((2, 1)).iter().zip(panels).enumerate()
    {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(36)
            .y_label_area_size(44)
            .build_cartesian_2d(0.0..SECONDS as f64, 0.0..top)?;
        let whole = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh().label_style(("sans-serif", 15)).x_desc("seconds").y_labels(6);
        mesh.x_label_formatter(&whole).y_label_formatter(&whole).draw()?;
        for (fault, name) in FAULTS {
            chart.draw_series([Rectangle::new(
                [(fault.start, 0.0), (fault.end, top)],
                BLACK.mix(0.07).filled(),
            )])?;
            chart.draw_series([Text::new(
                name,
                (fault.start + 0.1, top * 0.98),
                ("sans-serif", 15),
            )])?;
        }
        for (run, (contender, color, width)) in runs.iter().zip(LINES) {
            let points =
                (0..SECONDS).map(|s| s as f64).map(|s| (s + 0.5, measure(run, s..s + 1.0)));
            let style = color.stroke_width(width);
            let name =
                if let Tower = contender { "tower or backon, no budget" } else { contender.name() };
            chart
                .draw_series(LineSeries::new(points, style))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if n == 1 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::Coordinate(360, 50))
                .label_font(("sans-serif", 16))
                .draw()?;
        }
    }
    Ok(root.present()?)
}
