//! From saved sweeps to the lines that the flags ask for, with their names and axes.

use std::path::PathBuf;

use anyhow::Result;
use perftest::Kind;
use perftest::report::bandwidth;

use super::axis::{Scale, size_label};
use super::chart::{Chart, Curve, MAX_CURVES, Mark};
use super::flags::{Axes, Figure, Flags, Setting};
use super::sweep::{DERIVED, Point, Settings, Sweep};
use crate::error::refuse;

/// The points of one line, each with its place on the x axis.
struct Group<'a> {
    file: &'a PathBuf,
    /// What its points have in common.
    settings: Settings,
    points: Vec<(f64, &'a Point)>,
}

/// `files` has the sweeps of each of the flags' files.
pub fn choose(flags: &Flags, files: &[Vec<Sweep>]) -> Result<Chart> {
    let sweeps: Vec<_> = (flags.files.iter().zip(files))
        .flat_map(|(file, sweeps)| sweeps.iter().map(move |sweep| (file, sweep)))
        .collect();
    let figure = choose_figure(flags, &sweeps)?;
    let groups = match flags.x_axis {
        _ if figure == Figure::Cdf => by_samples(&sweeps)?,
        Setting::Size => sweeps.iter().map(|&(file, sweep)| by_size(file, sweep)).collect(),
        setting => by_setting(setting, &sweeps)?,
    };
    if groups.len() > MAX_CURVES {
        refuse!("the files make {} lines, and a chart has at most {MAX_CURVES}", groups.len());
    }
    let labels = match (labels(flags, &groups), &flags.label[..]) {
        (usual, []) => usual,
        (usual, given) if given.len() == usual.len() => given.into(),
        (usual, _) => {
            refuse!("give one --label for each of these lines, in this order: {}", usual.join("; "))
        }
    };

    let (subject, y_label) = match figure {
        Figure::Latency => ("latency", "Latency (µs)"),
        Figure::Cdf => ("latency", "Fraction of samples"),
        Figure::Bandwidth if flags.gbits => ("bandwidth", "Average bandwidth (Gbit/s)"),
        Figure::Bandwidth => ("bandwidth", "Average bandwidth (MiB/s)"),
        Figure::MessageRate => ("message rate", "Message rate (million/s)"),
    };
    let is_linear = |axis| flags.linear == Some(axis) || flags.linear == Some(Axes::Xy);
    let logarithmic = |is_linear| if is_linear { Scale::Linear } else { Scale::Decades };
    let (x_label, x_scale, y_scale) = match (figure, flags.x_axis) {
        (Figure::Cdf, _) => ("Latency (µs)", logarithmic(flags.linear.is_some()), Scale::Fraction),
        (_, setting) => {
            let has_zero =
                groups.iter().flat_map(|group| &group.points).any(|point| point.0 == 0.0);
            let scale = match setting {
                Setting::Size if is_linear(Axes::X) => Scale::LinearSizes,
                Setting::Size => Scale::Sizes,
                _ => Scale::Counts { is_linear: has_zero || is_linear(Axes::X) },
            };
            (setting.names().1, scale, logarithmic(is_linear(Axes::Y)))
        }
    };
    Ok(Chart {
        title: flags.title.clone().unwrap_or_else(|| title(subject, &groups)),
        x_label: flags.x_label.clone().unwrap_or(x_label.into()),
        y_label: flags.y_label.clone().unwrap_or(y_label.into()),
        x_scale,
        y_scale,
        curves: groups
            .iter()
            .zip(labels)
            .map(|(group, label)| curve(group, label, figure, flags.gbits))
            .collect(),
    })
}

fn choose_figure(flags: &Flags, sweeps: &[(&PathBuf, &Sweep)]) -> Result<Figure> {
    let (first, kind) = (sweeps[0].0.display(), sweeps[0].1.kind);
    match sweeps.iter().find(|(_, sweep)| sweep.kind != kind) {
        Some((other, _)) if *other == sweeps[0].0 => {
            refuse!("{first} has both latency and bandwidth: plot them apart")
        }
        Some((other, _)) => {
            refuse!(
                "one of {first} and {} is latency and the other bandwidth: plot them apart",
                other.display()
            )
        }
        None => {}
    }
    Ok(match (kind, flags.figure) {
        (_, Some(Figure::Cdf)) if flags.x_axis != Setting::Size => {
            refuse!("a CDF has latency on its x axis: drop --x-axis")
        }
        (Kind::Latency, None) => Figure::Latency,
        (Kind::Bandwidth, None) => Figure::Bandwidth,
        (Kind::Latency, Some(figure @ (Figure::Latency | Figure::Cdf))) => figure,
        (Kind::Bandwidth, Some(figure @ (Figure::Bandwidth | Figure::MessageRate))) => figure,
        (Kind::Latency, _) => refuse!("{first} holds latency, so --figure is latency or cdf"),
        (Kind::Bandwidth, _) => {
            refuse!("{first} holds bandwidth, so --figure is bandwidth or message_rate")
        }
    })
}

fn by_size<'a>(file: &'a PathBuf, sweep: &'a Sweep) -> Group<'a> {
    let points = sweep.points.iter().map(|point| (point.bytes as f64, point)).collect();
    Group { file, settings: sweep.settings.clone(), points }
}

fn settings_of(sweep: &Sweep, point: &Point) -> Settings {
    let mut settings = sweep.settings.clone();
    settings.insert("size", size_label(point.bytes as f64));
    settings.extend(point.cq_moderation.clone().map(|moderation| ("cq_moderation", moderation)));
    settings
}

/// A line for each row that has samples.
fn by_samples<'a>(sweeps: &[(&'a PathBuf, &'a Sweep)]) -> Result<Vec<Group<'a>>> {
    let mut groups = Vec::new();
    for &(file, sweep) in sweeps {
        for point in &sweep.points {
            if point.samples.is_empty() {
                refuse!(
                    "{} has no samples of {} bytes: run with -H, and save the table or --json",
                    file.display(),
                    point.bytes
                );
            }
            groups.push(Group {
                file,
                settings: settings_of(sweep, point),
                points: vec![(0.0, point)],
            });
        }
    }
    Ok(groups)
}

/// Points of all files form one line if they differ only in `setting`, and in what follows from it.
fn by_setting<'a>(setting: Setting, sweeps: &[(&'a PathBuf, &'a Sweep)]) -> Result<Vec<Group<'a>>> {
    let (name, mut groups) = (setting.names().0, Vec::<Group<'_>>::new());
    for &(file, sweep) in sweeps {
        for point in &sweep.points {
            let mut settings = settings_of(sweep, point);
            let Some(x) =
                settings.remove(name).and_then(|text| text.parse::<u32>().ok()).map(f64::from)
            else {
                refuse!("{} does not give its {name}", file.display());
            };
            settings.retain(|name, _| {
                !DERIVED.contains(name) && (*name, setting) != ("tx_depth", Setting::PostList)
            });
            let has_room = |group: &Group<'_>| {
                group.settings == settings && group.points.iter().all(|point| point.0 != x)
            };
            match groups.iter().position(has_room) {
                Some(index) => groups[index].points.push((x, point)),
                None => groups.push(Group { file, settings, points: vec![(x, point)] }),
            }
        }
    }
    groups
        .iter_mut()
        .for_each(|group| group.points.sort_by(|one, other| one.0.total_cmp(&other.0)));
    Ok(groups)
}

/// A line is named after its file, unless it is made of several. To that are added the settings in
/// which it differs from the other lines of that name, and a number if there are none.
fn labels(flags: &Flags, groups: &[Group<'_>]) -> Vec<String> {
    let stem = |file: &PathBuf| file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let file_name = |group: &Group<'_>| match flags.x_axis {
        Setting::Size
            if flags
                .files
                .iter()
                .any(|file| file != group.file && stem(file) == stem(group.file)) =>
        {
            Some(group.file.display().to_string())
        }
        Setting::Size => Some(stem(group.file)),
        _ => None,
    };
    let label = |group: &Group<'_>| {
        let namesakes = || groups.iter().filter(|other| file_name(other) == file_name(group));
        let differs = |name: &str, value| {
            namesakes().any(|other| other.settings.get(name).is_some_and(|other| other != value))
        };
        let telling = (group.settings.iter())
            .filter(|&(name, value)| !DERIVED.contains(name) && differs(name, value));
        let words: Vec<_> = file_name(group)
            .into_iter()
            .chain(telling.filter_map(|(name, value)| describe(name, value)))
            .collect();
        if words.is_empty() { stem(group.file) } else { words.join(", ") }
    };
    let labels: Vec<_> = groups.iter().map(label).collect();
    let numbered = |(index, label): (usize, &String)| {
        let count = |labels: &[String]| labels.iter().filter(|other| *other == label).count();
        if count(&labels) > 1 {
            format!("{label}, run {}", count(&labels[..=index]))
        } else {
            label.clone()
        }
    };
    labels.iter().enumerate().map(numbered).collect()
}

fn describe(name: &str, value: &str) -> Option<String> {
    Some(match (name, value) {
        (_, "false") => return None,
        (_, "true") => name.into(),
        ("verb" | "connection", _) => value.to_uppercase(),
        ("size" | "device" | "guest" | "data_path", _) => value.into(),
        _ => format!("{name} {value}"),
    })
}

/// The verb and the size are named if all lines share them.
fn title(subject: &str, groups: &[Group<'_>]) -> String {
    let shared = |name| {
        let first = groups[0].settings.get(name);
        first.filter(|_| groups.iter().all(|group| group.settings.get(name) == first))
    };
    let verb = shared("verb").map_or("RDMA".into(), |verb| verb.to_uppercase());
    shared("size").map_or(format!("{verb} {subject}"), |size| format!("{verb} {subject} at {size}"))
}

fn curve(group: &Group<'_>, label: String, figure: Figure, gbits: bool) -> Curve {
    if figure == Figure::Cdf {
        let mut samples = group.points[0].1.samples.clone();
        samples.sort_by(f64::total_cmp);
        let share = |count: usize| count as f64 / samples.len() as f64;
        let steps = samples
            .iter()
            .enumerate()
            .flat_map(|(index, &x)| [(x, share(index)), (x, share(index + 1))]);
        let marks = steps.map(|(x, y)| Mark { x, y, spread: None }).collect();
        return Curve { label, marks, has_markers: false, tail: None };
    }
    let mark = |&(x, point): &(f64, &Point)| {
        let rate = |value: f64| value / bandwidth(1.0, point.bytes, false);
        let convert = |value: f64| match figure {
            Figure::MessageRate => rate(value) / 1e6,
            Figure::Bandwidth if gbits => bandwidth(rate(value), point.bytes, true),
            _ => value,
        };
        Mark { x, y: convert(point.value), spread: point.spread.map(|spread| spread.map(convert)) }
    };
    let tail: Vec<_> =
        group.points.iter().filter_map(|&(x, point)| Some((x, point.p99?))).collect();
    let tail = (!tail.is_empty()).then(|| (format!("{label}, p99"), tail));
    let label = match tail {
        _ if group.points.iter().any(|point| point.1.is_mean) => format!("{label}, mean"),
        Some(_) => format!("{label}, typical"),
        None => label,
    };
    Curve { label, marks: group.points.iter().map(mark).collect(), has_markers: true, tail }
}
