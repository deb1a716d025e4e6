//! A picture of lines, polygons and text, which can be written as SVG or as PNG.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use svg::node::element::{Polygon, Polyline, Rectangle, Text};
use tiny_skia::{
    Color, FillRule, LineJoin, Paint, Path, PathBuilder, Pixmap, StrokeDash, Transform,
};
use ttf_parser::{Face, GlyphId, OutlineBuilder};

/// A PNG has this many pixels for each unit, which is 300 to the inch across a page.
const PNG_SCALE: f32 = 3.0;
const DASHES: [f32; 2] = [5.0, 4.0];

/// The program carries its font, so that a PNG is the same on a machine that has none.
static FONT: LazyLock<Face<'static>> =
    LazyLock::new(|| Face::parse(dejavu::sans::regular(), 0).expect("the embedded font is valid"));

/// Red, green and blue.
pub type Colour = [u8; 3];
/// From the left, and from the top.
pub type Place = [f32; 2];

#[derive(Clone, Copy)]
pub struct Stroke {
    pub colour: Colour,
    pub width: f32,
    pub is_dashed: bool,
}

impl Stroke {
    pub fn thin(colour: Colour) -> Self {
        Self { colour, width: 1.0, is_dashed: false }
    }
}

/// The point of a text's baseline that lies at its place.
#[derive(Clone, Copy, PartialEq)]
pub enum Anchor {
    Start,
    Middle,
    End,
    /// The middle, and the text runs upwards.
    Upright,
}

pub enum Shape {
    Line { places: Vec<Place>, stroke: Stroke },
    Polygon { corners: Vec<Place>, edge: Colour, fill: Colour },
    Text { text: String, place: Place, size: f32, anchor: Anchor },
}

pub struct Canvas {
    width: f32,
    pub height: f32,
    /// From the back to the front.
    pub shapes: Vec<Shape>,
}

fn glyphs(text: &str) -> impl Iterator<Item = (GlyphId, f32)> {
    let glyphs = text.chars().map(|letter| FONT.glyph_index(letter).unwrap_or_default());
    glyphs.map(|glyph| (glyph, FONT.glyph_hor_advance(glyph).unwrap_or(0).into()))
}

pub fn text_width(text: &str, size: f32) -> f32 {
    glyphs(text).map(|(_, advance)| advance).sum::<f32>().abs() * size
        / f32::from(FONT.units_per_em())
}

impl Canvas {
    pub fn new(width: f32) -> Self {
        Self { width, height: 0.0, shapes: Vec::new() }
    }

    pub fn line(&mut self, mut places: Vec<Place>, stroke: Stroke) {
        // A million samples make no better a curve than those that can be told apart.
        places.dedup_by(|next, kept| (next[0] - kept[0]).hypot(next[1] - kept[1]) < 0.2);
        if places.len() > 1 {
            self.shapes.push(Shape::Line { places, stroke });
        }
    }

    pub fn text(&mut self, text: &str, place: Place, size: f32, anchor: Anchor) {
        // XML has no way to write a control character.
        let text = text.replace(
            |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'),
            " ",
        );
        if !text.is_empty() {
            self.shapes.push(Shape::Text { text, place, size, anchor });
        }
    }

    pub fn to_svg(&self) -> String {
        let colour = |[red, green, blue]: Colour| format!("#{red:02x}{green:02x}{blue:02x}");
        let points = |places: &[Place]| {
            places.iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ")
        };
        let mut document = svg::Document::new()
            .set("width", self.width)
            .set("height", self.height)
            .set("viewBox", (0, 0, self.width, self.height))
            .set("font-family", "DejaVu Sans, sans-serif")
            .set("stroke-linejoin", "round")
            .add(
                Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "#ffffff"),
            );
        for shape in &self.shapes {
            document = match shape {
                Shape::Line { places, stroke } => {
                    let line = Polyline::new()
                        .set("points", points(places))
                        .set("fill", "none")
                        .set("stroke", colour(stroke.colour))
                        .set("stroke-width", stroke.width);
                    document.add(if stroke.is_dashed {
                        line.set("stroke-dasharray", DASHES.to_vec())
                    } else {
                        line
                    })
                }
                Shape::Polygon { corners, edge, fill } => document.add(
                    Polygon::new()
                        .set("points", points(corners))
                        .set("stroke", colour(*edge))
                        .set("fill", colour(*fill)),
                ),
                Shape::Text { text, place: [x, y], size, anchor } => {
                    let (side, turn) = match anchor {
                        Anchor::Start => ("start", ""),
                        Anchor::Middle => ("middle", ""),
                        Anchor::End => ("end", ""),
                        Anchor::Upright => ("middle", " rotate(-90)"),
                    };
                    let text =
                        Text::new(text).set("transform", format!("translate({x:.1} {y:.1}){turn}"));
                    document.add(text.set("font-size", *size).set("text-anchor", side))
                }
            };
        }
        format!("{document}\n")
    }

    pub fn to_png(&self) -> Result<Vec<u8>> {
        let [width, height] = [self.width, self.height].map(|length| (length * PNG_SCALE) as u32);
        let mut pixmap = Pixmap::new(width, height).context("the picture has no size")?;
        pixmap.fill(Color::WHITE);
        let scale = Transform::from_scale(PNG_SCALE, PNG_SCALE);
        let paint = |[red, green, blue]: Colour| {
            let mut paint = Paint::default();
            paint.set_color_rgba8(red, green, blue, u8::MAX);
            paint
        };
        for shape in &self.shapes {
            let (path, fill, stroke) = match shape {
                Shape::Line { places, stroke } => {
                    (path_through(places, false), None, Some(*stroke))
                }
                Shape::Polygon { corners, edge, fill } => {
                    (path_through(corners, true), Some(*fill), Some(Stroke::thin(*edge)))
                }
                Shape::Text { text, place, size, anchor } => {
                    (outline(text, *place, *size, *anchor), Some([0; 3]), None)
                }
            };
            let Some(path) = path else { continue };
            if let Some(fill) = fill {
                pixmap.fill_path(&path, &paint(fill), FillRule::Winding, scale, None);
            }
            if let Some(Stroke { colour, width, is_dashed }) = stroke {
                let dash = StrokeDash::new(DASHES.into(), 0.0).filter(|_| is_dashed);
                let stroke = tiny_skia::Stroke {
                    width,
                    dash,
                    line_join: LineJoin::Round,
                    ..Default::default()
                };
                pixmap.stroke_path(&path, &paint(colour), &stroke, scale, None);
            }
        }
        Ok(pixmap.encode_png()?)
    }
}

fn path_through(places: &[Place], is_closed: bool) -> Option<Path> {
    let (mut path, &[x, y]) = (PathBuilder::new(), places.first()?);
    path.move_to(x, y);
    places[1..].iter().for_each(|&[x, y]| path.line_to(x, y));
    if is_closed {
        path.close();
    }
    path.finish()
}

fn outline(text: &str, [x, y]: Place, size: f32, anchor: Anchor) -> Option<Path> {
    let mut pen = Pen { path: PathBuilder::new(), x: 0.0 };
    for (glyph, advance) in glyphs(text) {
        FONT.outline_glyph(glyph, &mut pen);
        pen.x += advance;
    }
    let (before, degrees) = match anchor {
        Anchor::Start => (0.0, 0.0),
        Anchor::Middle => (0.5, 0.0),
        Anchor::End => (1.0, 0.0),
        Anchor::Upright => (0.5, -90.0),
    };
    // In a font, y rises upwards.
    let scale = size / f32::from(FONT.units_per_em());
    let transform = Transform::from_translate(-before * pen.x, 0.0).post_scale(scale, -scale);
    pen.path.finish()?.transform(transform.post_rotate(degrees).post_translate(x, y))
}

/// Draws glyphs side by side, in the font's own units.
struct Pen {
    path: PathBuilder,
    x: f32,
}

impl OutlineBuilder for Pen {
    fn move_to(&mut self, x: f32, y: f32) {
        self.path.move_to(self.x + x, y);
    }

    fn line_to(&mut self, x: f32, y: f32) {
        self.path.line_to(self.x + x, y);
    }

    fn quad_to(&mut self, x1: f32, y1: f32, x: f32, y: f32) {
        self.path.quad_to(self.x + x1, y1, self.x + x, y);
    }

    fn curve_to(&mut self, x1: f32, y1: f32, x2: f32, y2: f32, x: f32, y: f32) {
        self.path.cubic_to(self.x + x1, y1, self.x + x2, y2, self.x + x, y);
    }

    fn close(&mut self) {
        self.path.close();
    }
}
