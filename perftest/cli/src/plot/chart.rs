//! Drawing series against message size, on logarithmic axes.

use anyhow::Result;
use perftest::Kind;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::series::Series;

/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(140, 140, 140),
];
pub const MAX_SERIES: usize = COLOURS.len();
const FONT: &str = "sans-serif";

fn size_label(exponent: f64) -> String {
    let exponent = exponent.round().max(0.0) as u32;
    format!(
        "{} {}",
        1 << (exponent % 10),
        ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][exponent as usize / 10]
    )
}

/// XML has no way to write a control character.
fn printable(text: &str) -> String {
    text.replace(
        |character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}'),
        " ",
    )
}

pub fn draw(all: &[Series], title: Option<&str>) -> Result<String> {
    let (subject, axis) = if all[0].kind == Kind::Latency {
        ("latency", "Latency (µs)")
    } else {
        ("bandwidth", "Average bandwidth (MiB/s)")
    };
    let verb = all[0].verb.as_ref().filter(|_| all.iter().all(|series| series.verb == all[0].verb));
    let title = title.map_or_else(
        || format!("{} {subject}", verb.map_or("RDMA".into(), |verb| verb.to_uppercase())),
        String::from,
    );

    // Both axes hold exponents, so that ticks fall on powers of two and of ten.
    let points = || all.iter().flat_map(|series| &series.points);
    let extent = |values: &mut dyn Iterator<Item = f64>| {
        values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
    };
    let (left, right) = extent(&mut points().map(|point| (point.bytes as f64).log2()));
    let (bottom, top) = extent(
        &mut points().flat_map(|point| [Some(point.value), point.p99]).flatten().map(f64::log10),
    );
    let (bottom, top) = (bottom.floor(), top.floor() + 1.0);
    let sizes: Vec<_> = (left.floor() as i32..=right.ceil() as i32)
        .step_by(if right - left > 11.0 { 2 } else { 1 })
        .map(f64::from)
        .collect();
    let decades: Vec<_> = (bottom as i32..=top as i32).map(f64::from).collect();

    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, (860, 480)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .caption(printable(&title), (FONT, 22))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(left.floor() - 0.5..right.ceil() + 0.5, bottom..top)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .x_labels(0)
        .y_labels(0)
        .x_desc("Message size")
        .y_desc(axis)
        .axis_desc_style((FONT, 16))
        .draw()?;
    let (grid, x_range) = (BLACK.mix(0.12), chart.x_range());
    let label = |anchor| TextStyle::from((FONT, 14)).pos(anchor);
    for size in sizes {
        chart.draw_series(LineSeries::new([(size, bottom), (size, top)], grid))?;
        let (x, y) = chart.backend_coord(&(size, bottom));
        root.draw_text(&size_label(size), &label(Pos::new(HPos::Center, VPos::Top)), (x, y + 8))?;
    }
    for decade in decades {
        for step in (1..10).map(|step| f64::from(step).log10()).filter(|step| decade + step <= top)
        {
            let line = [(x_range.start, decade + step), (x_range.end, decade + step)];
            chart.draw_series(LineSeries::new(
                line,
                if step == 0.0 { grid } else { BLACK.mix(0.04) },
            ))?;
        }
        let (x, y) = chart.backend_coord(&(x_range.start, decade));
        let text = format!("{:.*}", -decade.min(0.0) as usize, 10_f64.powf(decade));
        root.draw_text(&text, &label(Pos::new(HPos::Right, VPos::Center)), (x - 8, y))?;
    }

    for (series, colour) in all.iter().zip(COLOURS) {
        let (name, place) = (printable(&series.label), |bytes: u64, value: f64| {
            ((bytes as f64).log2(), value.log10())
        });
        let values = series.points.iter().map(|point| place(point.bytes, point.value));
        let tails: Vec<_> =
            series.points.iter().filter_map(|point| Some(place(point.bytes, point.p99?))).collect();
        chart
            .draw_series(LineSeries::new(values, colour.filled().stroke_width(2)).point_size(3))?
            .label(if tails.is_empty() { name.clone() } else { format!("{name}, typical") })
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 22, y)], colour.stroke_width(2)));
        if !tails.is_empty() {
            chart.draw_series(tails.iter().map(|&tail| Circle::new(tail, 2, colour)))?;
            chart
                .draw_series(DashedLineSeries::new(tails, 5, 4, colour.into()))?
                .label(format!("{name}, p99"))
                .legend(move |(x, y)| {
                    plotters::element::DashedPathElement::new([(x, y), (x + 22, y)], 5, 4, colour)
                });
        }
    }
    let position = if all[0].kind == Kind::Latency {
        SeriesLabelPosition::UpperLeft
    } else {
        SeriesLabelPosition::LowerRight
    };
    chart
        .configure_series_labels()
        .position(position)
        .label_font((FONT, 15))
        .background_style(WHITE.mix(0.9))
        .border_style(grid)
        .draw()?;
    root.present()?;
    drop((chart, root));
    Ok(svg)
}
