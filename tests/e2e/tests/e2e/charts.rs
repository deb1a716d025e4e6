//! What `univerbs plot` draws, read back from the SVG in the units of its axes.

use std::fs;

use harness::*;

const RULE: &str =
    "---------------------------------------------------------------------------------------";
/// The colours of the first two lines.
const COLOURS: [&str; 2] = ["#0072b2", "#d55e00"];

/// A table as stock perftest prints it, with `rows` of bytes and MiB/s.
fn table(qps: u32, rows: &[(u32, f64)]) -> String {
    let row = |&(bytes, speed): &(u32, f64)| {
        format!(" {bytes}  5000  0.00  {speed:.2}\t\t {:.6}\n", speed * 1.048576 / f64::from(bytes))
    };
    format!(
        "{RULE}\n   RDMA_Write BW Test\n Number of qps   : {qps}\t\tTransport type : IB\n{RULE}\n \
         #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n{}{RULE}\n",
        rows.iter().map(row).collect::<String>()
    )
}

fn attempt(flags: &[&str], files: &[&str], output: &str) -> (Finished, Vec<u8>) {
    let directory = tempfile::tempdir().unwrap();
    let names = ["a", "b", "c", "d", "e"].into_iter().take(files.len());
    names
        .clone()
        .zip(files)
        .for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
    let finished =
        run(command("plot -o").arg(output).args(flags).args(names).current_dir(&directory));
    (finished, fs::read(directory.path().join(output)).unwrap_or_default())
}

struct Chart {
    /// Each text with its anchor and its place.
    texts: Vec<(String, String, [f64; 2])>,
    /// Each line with its colour, whether it is a main one, and its places.
    lines: Vec<(String, bool, Vec<[f64; 2]>)>,
}

impl Chart {
    fn of(flags: &[&str], files: &[&str]) -> Self {
        let (finished, svg) = attempt(flags, files, "out.svg");
        finished.success();
        let document = roxmltree::Document::parse(str::from_utf8(&svg).unwrap()).unwrap();
        let places = |text: &str| {
            let numbers: Vec<f64> =
                text.split([' ', ',', '(', ')']).filter_map(|word| word.parse().ok()).collect();
            numbers.as_chunks().0.to_vec()
        };
        let named = |name| document.descendants().filter(move |node| node.has_tag_name(name));
        let get = |node: roxmltree::Node<'_, '_>, name| node.attribute(name).unwrap().to_owned();
        Self {
            texts: named("text")
                .map(|node| {
                    (
                        node.text().unwrap().trim().into(),
                        get(node, "text-anchor"),
                        places(&get(node, "transform"))[0],
                    )
                })
                .collect(),
            lines: named("polyline")
                .map(|node| {
                    (
                        get(node, "stroke"),
                        get(node, "stroke-width") == "2",
                        places(&get(node, "points")),
                    )
                })
                .collect(),
        }
    }

    fn place_of(&self, text: &str) -> [f64; 2] {
        let found = self.texts.iter().find(|found| found.0 == text);
        found.unwrap_or_else(|| panic!("no {text:?} in {:?}", self.texts)).2
    }

    fn legend(&self) -> Vec<&str> {
        self.texts.iter().filter(|text| text.1 == "start").map(|text| &*text.0).collect()
    }

    fn line(&self, index: usize) -> &[[f64; 2]] {
        &self.lines.iter().find(|line| line.0 == COLOURS[index] && line.1).unwrap().2
    }

    /// Asserts that `places` have these heights, on a linear y axis.
    #[track_caller]
    fn assert_heights(&self, places: &[[f64; 2]], expected: &[f64]) {
        // A tick's label stands a little below the tick.
        let ticks = self.texts.iter().filter(|text| text.1 == "end");
        let ticks: Vec<_> =
            ticks.map(|text| (text.0.parse::<f64>().unwrap(), text.2[1] - 4.5)).collect();
        let ((zero, bottom), (most, top)) = (ticks[0], ticks[ticks.len() - 1]);
        let heights: Vec<_> =
            places.iter().map(|place| most * (bottom - place[1]) / (bottom - top)).collect();
        let agree = heights
            .iter()
            .zip(expected)
            .all(|(found, wanted)| (found - wanted).abs() < most / 500.0);
        assert!(
            zero == 0.0 && heights.len() == expected.len() && agree,
            "{heights:?} are not {expected:?}"
        );
    }
}

#[test]
fn a_log_may_hold_prose_several_sweeps_or_one_run_for_each_size() {
    let (first, second) =
        (table(1, &[(64, 100.0), (4096, 300.0)]), table(1, &[(64, 150.0), (4096, 250.0)]));
    let chart = Chart::of(
        &["--linear"],
        &[&format!("{first}2 sweeps were run, 3 4 times.\n{second}10 20 30\n")],
    );
    assert_eq!(chart.legend(), ["a, run 1", "a, run 2"]);
    chart.assert_heights(chart.line(0), &[100.0, 300.0]);
    chart.assert_heights(chart.line(1), &[150.0, 250.0]);

    let runs = [(1, 4096, 300.0), (2, 4096, 400.0), (1, 64, 100.0), (2, 64, 200.0)];
    let chart = Chart::of(
        &["--linear"],
        &[&runs.map(|(qps, bytes, speed)| table(qps, &[(bytes, speed)])).concat()],
    );
    assert_eq!(chart.legend(), ["a, qps 1", "a, qps 2"]);
    chart.assert_heights(chart.line(1), &[200.0, 400.0]);
}

#[test]
fn the_figure_and_the_x_axis_can_be_chosen() {
    let files =
        [(16, 400.0), (1, 100.0), (4, 200.0)].map(|(qps, speed)| table(qps, &[(1024, speed)]));
    let files = files.each_ref().map(String::as_str);
    let chart = Chart::of(&["--x-axis", "-q", "--figure", "message_rate", "--linear"], &files);
    chart.assert_heights(chart.line(0), &[0.1024, 0.2048, 0.4096]);
    let across: Vec<_> = chart.line(0).iter().map(|place| place[0]).collect();
    assert_eq!(across, ["1", "4", "16"].map(|tick| chart.place_of(tick)[0]));
    assert!((across[1] - across[0].midpoint(across[2])).abs() < 0.2, "the axis is logarithmic");
    for text in ["Queue pairs", "WRITE message rate at 1 KiB"] {
        chart.place_of(text);
    }

    let chart = Chart::of(&["--x-axis", "qps", "--report_gbits", "--linear=xy"], &files);
    let line = chart.line(0);
    chart.assert_heights(line, &[0.8389, 1.6777, 3.3554]);
    assert!(
        ((line[1][0] - line[0][0]) / (line[2][0] - line[0][0]) - 0.2).abs() < 0.01,
        "the axis is linear"
    );
    attempt(&["--x-axis", "mtu"], &files, "out.svg").0.fails(2, "a does not give its mtu");
    attempt(&["--figure", "cdf"], &files, "out.svg").0.fails(2, "a holds bandwidth");
}

#[test]
fn repeats_become_error_bars_in_every_form() {
    let line = "bw write --sizes 4K,64K --repeat 3 -n 200 -d soft0 --guest process";
    for form in ["", "--json", "--csv"] {
        let saved = univerbs!("{line} {form}").success().stdout;
        let numbers = |separator, row: Option<&str>| -> Vec<f64> {
            row.unwrap()
                .split(separator)
                .filter(|field| !field.is_empty() || separator == [','])
                .map(|field| field.parse().unwrap_or(0.0))
                .collect()
        };
        let [median, lowest, highest] = match form {
            "" => [3, 5, 6].map(|at| {
                numbers(
                    [' '],
                    saved.replace('\t', " ").lines().find(|row| row.starts_with(" 65536")),
                )[at]
            }),
            "--json" => ["", "/lowest", "/highest"].map(|part| {
                let document: serde_json::Value = saved.parse().unwrap();
                document
                    .pointer(&format!("/results/1{part}/bw_avg_mib_s"))
                    .unwrap()
                    .as_f64()
                    .unwrap()
            }),
            _ => ["", "lowest_", "highest_"].map(|part| {
                let at = saved
                    .split(',')
                    .position(|name| name == format!("{part}bw_avg_mib_s"))
                    .unwrap();
                numbers([','], saved.lines().nth(2))[at]
            }),
        };
        let chart = Chart::of(&["--linear"], &[&saved]);
        let point = chart.line(0)[1];
        chart.assert_heights(&[point], &[median]);
        let caps = chart.lines.iter().filter(|line| {
            line.0 == COLOURS[0] && !line.1 && (line.2[0][0] + 5.0 - point[0]).abs() < 0.2
        });
        chart.assert_heights(&caps.map(|line| line.2[0]).collect::<Vec<_>>(), &[lowest, highest]);
        if form == "--csv" {
            assert_eq!(Chart::of(&["--linear"], &[&saved.replace(',', ";")]).lines, chart.lines);
        }
    }
}

#[test]
fn samples_become_a_cdf() {
    let heading = " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n";
    let table = format!(
        "{heading}#, usec\n1, 10\n2, 1\n3, 100\n4, 10\n{RULE}\n{heading} 2 4 1.00 100.00 10.00 30.25\n"
    );
    let chart = Chart::of(&["--figure", "cdf"], &[&table]);
    chart.assert_heights(chart.line(0), &[0.0, 0.25, 0.25, 0.5, 0.75, 0.75, 1.0]);
    let across: Vec<_> = chart.line(0).iter().map(|place| place[0]).collect();
    assert_eq!(
        across,
        ["1", "1", "10", "10", "10", "100", "100"].map(|tick| chart.place_of(tick)[0])
    );

    let saved = |flags| {
        univerbs!("lat read --sizes 8,4K -n 50 -d soft0 --guest process {flags}").success().stdout
    };
    let chart = Chart::of(&["--figure", "cdf"], &[&saved("-H"), &saved("-U --json")]);
    assert_eq!(chart.legend(), ["a, 8 B", "a, 4 KiB", "b, 8 B", "b, 4 KiB"]);
    attempt(&["--figure", "cdf"], &[&saved("")], "out.svg").0.fails(2, "run with -H");
}

#[test]
fn out_json_is_read_as_each_version_writes_it() {
    // 45.06 MiB/s, in Gbit/s.
    let bare = "{\ntest_info: {\ntest: RDMA_Write_BW_Test,\nDevice: \"rxe0\",\nTX_depth : 128,\n},\n\
        results: {\nMsgSize: 65536,\nn_iterations: 5000,\nBW_peak: 0.00,\nBW_average: 0.38,\nMsgRate: 0.000721,\n},\n}\n";
    let quoted = r#"{"test_info": {"test": "RDMA_Write_BW_Test"},
        "results": {"MsgSize": 8388608, "BW_average": 20.00, "MsgRate": 0.000003}}"#;
    for (file, speed) in [(bare, 45.06), (quoted, 20.0)] {
        let chart = Chart::of(
            &["--linear"],
            &[&format!(
                "{file}\n{}",
                file.replace("MsgSize: 65536", "MsgSize: 32768")
                    .replace("0.000721", "0.001442")
                    .replace("8388608", "7000000")
            )],
        );
        chart.assert_heights(chart.line(0), &[speed; 2]);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = format!(
        "lat write -a -n 5 -d soft0 --guest process --json --out_json_file {}",
        file.path().display()
    );
    let report = univerbs!("{line}").success().stdout;
    let chart = Chart::of(&[], &[&report, &fs::read_to_string(&file).unwrap()]);
    assert!(chart.line(0).len() == 21 && chart.line(0) == chart.line(1));
}

#[test]
fn the_users_words_stand_in_the_chart_and_the_legend_covers_no_point() {
    let files = [1.0, 10.0, 100.0, 1000.0, 5.0]
        .map(|speed| table(1, &[(2, speed), (4096, 1000.0 / speed)]));
    let files = files.each_ref().map(String::as_str);
    let labels = ["<guest>", "a & b", "\"c\"", "]]>", "µ"];
    let mut flags = vec!["--title", "</text>", "--x-label", "Across", "--y-label", "Up"];
    flags.extend(labels.iter().flat_map(|label| ["--label", label]));
    let chart = Chart::of(&flags, &files);
    assert_eq!(chart.legend(), labels);
    let [title, across, up] = ["</text>", "Across", "Up"].map(|text| chart.place_of(text));
    let points = [chart.line(0), chart.line(1)].concat();
    assert!(
        points.iter().all(|point| title[1] < point[1] && point[1] < across[1] && up[0] < point[0])
    );
    assert!(labels.iter().all(|label| chart.place_of(label)[1] > across[1]));
    attempt(&["--label", "one"], &files, "out.svg").0.fails(2, "in this order: a; b; c; d; e");
}

#[test]
fn the_format_is_that_of_the_name() {
    let file = table(1, &[(64, 100.0), (4096, 300.0)]);
    let (finished, png) = attempt(&[], &[&file], "out.PNG");
    finished.success();
    let picture = tiny_skia::Pixmap::decode_png(&png).unwrap();
    // The PNG has three pixels for each unit of the SVG.
    let chart = Chart::of(&[], &[&file]);
    let pixel = |[x, y]: [f64; 2]| picture.pixel((3.0 * x) as u32, (3.0 * y) as u32).unwrap();
    for point in chart.line(0).iter().map(|&place| pixel(place)) {
        assert_eq!(
            format!("#{:02x}{:02x}{:02x}", point.red(), point.green(), point.blue()),
            COLOURS[0]
        );
    }
    let [x, y] = chart.place_of("WRITE bandwidth");
    assert!(
        (-50..50).any(|step| pixel([x + f64::from(step), y - 5.0]).red() == 0),
        "the title has ink"
    );

    let (finished, written) = attempt(&[], &[&file], "out.pdf");
    finished.fails(2, ".svg or .png");
    assert!(written.is_empty());
}
