//! The layout of a chart. The legend has a place of its own below the axes, so it covers nothing.

use super::axis::{Axis, Scale};
use super::canvas::{Anchor, Canvas, Colour, Place, Shape, Stroke, text_width};

/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [Colour; 8] = [
    [0, 114, 178],
    [213, 94, 0],
    [0, 158, 115],
    [204, 121, 167],
    [230, 159, 0],
    [86, 180, 233],
    [0, 0, 0],
    [140, 140, 140],
];
pub const MAX_CURVES: usize = COLOURS.len();

const WIDTH: f32 = 860.0;
const PLOT_HEIGHT: f32 = 360.0;
const MARGIN: f32 = 16.0;
/// The sizes of type.
const TITLE: f32 = 19.0;
const AXIS_LABEL: f32 = 15.0;
const SMALL: f32 = 13.0;
const LEGEND_ROW: f32 = 21.0;
/// The room for the sample of a line in the legend, and the gap after an entry.
const SAMPLE_WIDTH: f32 = 38.0;
const LEGEND_GAP: f32 = 24.0;

pub struct Chart {
    pub title: String,
    pub x_label: String,
    pub y_label: String,
    pub x_scale: Scale,
    pub y_scale: Scale,
    pub curves: Vec<Curve>,
}

pub struct Curve {
    pub label: String,
    pub marks: Vec<Mark>,
    pub has_markers: bool,
    /// The 99th percentiles, with their name. They make a dashed line.
    pub tail: Option<(String, Vec<(f64, f64)>)>,
}

pub struct Mark {
    pub x: f64,
    pub y: f64,
    /// The ends of its error bar.
    pub spread: Option<[f64; 2]>,
}

/// The area between the axes.
struct Frame {
    x: Axis,
    y: Axis,
    left: f32,
    right: f32,
    top: f32,
    bottom: f32,
}

impl Frame {
    fn new(chart: &Chart) -> Self {
        let marks = || chart.curves.iter().flat_map(|curve| &curve.marks);
        let tails = chart.curves.iter().flat_map(|curve| &curve.tail).flat_map(|tail| &tail.1);
        let heights = marks().flat_map(|mark| mark.spread.into_iter().flatten().chain([mark.y]));
        let x = Axis::new(chart.x_scale, marks().map(|mark| mark.x).collect());
        let y = Axis::new(chart.y_scale, heights.chain(tails.map(|tail| tail.1)).collect());
        let labels = y.ticks.iter().flat_map(|tick| &tick.label);
        let widest = labels.map(|label| text_width(label, SMALL)).fold(0.0, f32::max);
        let top = if chart.title.is_empty() { MARGIN } else { MARGIN + 2.0 * TITLE };
        let left = MARGIN + AXIS_LABEL + 20.0 + widest;
        Self { x, y, left, right: WIDTH - 2.0 * MARGIN, top, bottom: top + PLOT_HEIGHT }
    }

    fn across(&self, x: f64) -> f32 {
        self.left + self.x.share(x) * (self.right - self.left)
    }

    fn down(&self, y: f64) -> f32 {
        self.bottom - self.y.share(y) * PLOT_HEIGHT
    }

    fn place(&self, x: f64, y: f64) -> Place {
        [self.across(x), self.down(y)]
    }
}

pub fn draw(chart: &Chart) -> Canvas {
    let (frame, mut canvas) = (Frame::new(chart), Canvas::new(WIDTH));
    let middle = [frame.left.midpoint(frame.right), frame.top.midpoint(frame.bottom)];
    let room = frame.right - frame.left;
    draw_axes(&frame, &mut canvas);
    for (text, place, size, room, anchor) in [
        (&chart.title, [middle[0], MARGIN + TITLE], TITLE, room, Anchor::Middle),
        (&chart.x_label, [middle[0], frame.bottom + 44.0], AXIS_LABEL, room, Anchor::Middle),
        (
            &chart.y_label,
            [MARGIN + AXIS_LABEL - 3.0, middle[1]],
            AXIS_LABEL,
            PLOT_HEIGHT,
            Anchor::Upright,
        ),
    ] {
        canvas.text(text, place, size_to_fit(text, size, room), anchor);
    }
    for (index, curve) in chart.curves.iter().enumerate() {
        draw_curve(&frame, index, curve, &mut canvas);
    }
    canvas.height = draw_legend(chart, &frame, &mut canvas);
    canvas
}

/// Long texts get smaller type.
fn size_to_fit(text: &str, size: f32, room: f32) -> f32 {
    size * (room / text_width(text, size)).min(1.0)
}

fn draw_axes(frame: &Frame, canvas: &mut Canvas) {
    let Frame { left, right, top, bottom, .. } = *frame;
    let grid = |is_named| Stroke::thin(if is_named { [215; 3] } else { [240; 3] });
    // A label is left out if it would touch the one before.
    let (mut free_from, mut free_below) = (0.0, f32::MAX);
    for tick in &frame.x.ticks {
        let x = frame.across(tick.value);
        canvas.line(vec![[x, top], [x, bottom]], grid(tick.label.is_some()));
        if let Some(label) =
            tick.label.as_ref().filter(|label| x - text_width(label, SMALL) / 2.0 > free_from)
        {
            canvas.text(label, [x, bottom + 19.0], SMALL, Anchor::Middle);
            free_from = x + text_width(label, SMALL) / 2.0 + 6.0;
        }
    }
    for tick in &frame.y.ticks {
        let y = frame.down(tick.value);
        canvas.line(vec![[left, y], [right, y]], grid(tick.label.is_some()));
        if let Some(label) = tick.label.as_ref().filter(|_| y < free_below) {
            canvas.text(label, [left - 8.0, y + 4.5], SMALL, Anchor::End);
            free_below = y - SMALL;
        }
    }
    canvas.line(vec![[left, top], [left, bottom], [right, bottom]], Stroke::thin([0; 3]));
}

fn stroke(index: usize, is_tail: bool) -> Stroke {
    Stroke { colour: COLOURS[index], width: if is_tail { 1.2 } else { 2.0 }, is_dashed: is_tail }
}

/// Each line has a shape of its own, so that the chart can be read in grey. A tail's are hollow.
fn draw_marker(index: usize, [x, y]: Place, is_tail: bool, canvas: &mut Canvas) {
    // The number of corners, and the direction of the first in eighths of a turn.
    const SHAPES: [(u8, f32); MAX_CURVES] =
        [(16, 0.0), (4, 1.0), (3, 6.0), (4, 0.0), (3, 2.0), (5, 6.0), (3, 0.0), (3, 4.0)];
    let (corners, first) = SHAPES[index];
    let radius = (2.2 + 6.0 / f32::from(corners)) * if is_tail { 0.85 } else { 1.0 };
    let corner = |corner| {
        let angle = std::f32::consts::TAU * (first / 8.0 + f32::from(corner) / f32::from(corners));
        [x + radius * angle.cos(), y + radius * angle.sin()]
    };
    let (edge, fill) = (COLOURS[index], if is_tail { [255; 3] } else { COLOURS[index] });
    canvas.shapes.push(Shape::Polygon { corners: (0..corners).map(corner).collect(), edge, fill });
}

fn draw_error_bar(x: f32, ends: [f32; 2], colour: Colour, canvas: &mut Canvas) {
    let stroke = Stroke { colour, width: 1.2, is_dashed: false };
    canvas.line(ends.map(|y| [x, y]).into(), stroke);
    ends.into_iter().for_each(|y| canvas.line(vec![[x - 5.0, y], [x + 5.0, y]], stroke));
}

fn draw_curve(frame: &Frame, index: usize, curve: &Curve, canvas: &mut Canvas) {
    let tail =
        curve.tail.iter().flat_map(|tail| &tail.1).map(|&(x, y)| frame.place(x, y)).collect();
    let main: Vec<_> = curve.marks.iter().map(|mark| frame.place(mark.x, mark.y)).collect();
    for (places, is_tail) in [(tail, true), (main, false)] {
        canvas.line(places.clone(), stroke(index, is_tail));
        for place in places.into_iter().filter(|_| curve.has_markers) {
            draw_marker(index, place, is_tail, canvas);
        }
    }
    for (x, spread) in curve.marks.iter().filter_map(|mark| Some((mark.x, mark.spread?))) {
        draw_error_bar(frame.across(x), spread.map(|y| frame.down(y)), COLOURS[index], canvas);
    }
}

/// Returns the height of the whole picture.
fn draw_legend(chart: &Chart, frame: &Frame, canvas: &mut Canvas) -> f32 {
    let mut entries = Vec::new();
    for (index, curve) in chart.curves.iter().enumerate() {
        entries.push((index, &curve.label, false));
        entries.extend(curve.tail.iter().map(|tail| (index, &tail.0, true)));
    }
    let room = frame.right - frame.left;
    let widest = entries.iter().map(|entry| text_width(entry.1, SMALL)).fold(0.0, f32::max);
    let column_width = SAMPLE_WIDTH + widest + LEGEND_GAP;
    let mut columns = (((room + LEGEND_GAP) / column_width) as usize).max(1);
    // A line and its tail stay side by side.
    if entries.len() > chart.curves.len() && columns > 1 {
        columns -= columns % 2;
    }
    let mut y = frame.bottom + 52.0;
    for row in entries.chunks(columns) {
        y += LEGEND_ROW;
        for (column, &(index, label, is_tail)) in row.iter().enumerate() {
            let x = frame.left + column as f32 * column_width;
            canvas.line(vec![[x, y - 4.5], [x + 30.0, y - 4.5]], stroke(index, is_tail));
            if chart.curves[index].has_markers {
                draw_marker(index, [x + 15.0, y - 4.5], is_tail, canvas);
            }
            canvas.text(
                label,
                [x + SAMPLE_WIDTH, y],
                size_to_fit(label, SMALL, room - SAMPLE_WIDTH),
                Anchor::Start,
            );
        }
    }
    if chart.curves.iter().flat_map(|curve| &curve.marks).any(|mark| mark.spread.is_some()) {
        y += LEGEND_ROW;
        draw_error_bar(frame.left + 15.0, [y - 11.0, y + 2.0], [0; 3], canvas);
        let text = "lowest and highest of the repeats; the point is their median";
        canvas.text(text, [frame.left + SAMPLE_WIDTH, y], SMALL, Anchor::Start);
    }
    y + MARGIN
}
