//! `univerbs plot`, and results that users have saved.

use std::fs;

use harness::*;

const TABLE: &str = "\
                    RDMA_Write Latency Test
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec]
 2       1000          1.10           9.00         1.50     \t       1.60        \t0.10   \t\t3.00    \t\t8.00
 4096    1000          2.10           19.00        2.50     \t       2.60        \t0.10   \t\t30.00   \t\t38.00
";

/// Plots files with these names and contents, and gives the SVG.
fn plot(files: &[(&str, &[u8])]) -> Result<String, Finished> {
    let directory = tempfile::tempdir().unwrap();
    files
        .iter()
        .for_each(|(name, contents)| fs::write(directory.path().join(name), contents).unwrap());
    let finished = run(command("plot -o out.svg")
        .args(files.iter().map(|file| file.0))
        .current_dir(&directory));
    fs::read_to_string(directory.path().join("out.svg")).map_err(|_| finished)
}

fn texts(svg: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(svg).unwrap();
    document
        .descendants()
        .filter(|node| node.has_tag_name("text"))
        .map(|node| node.text().unwrap().trim().into())
        .collect()
}

#[test]
fn a_result_and_a_stock_table_share_a_chart_and_names_stay_text() {
    let ours = univerbs!("lat write -a -n 5 -d soft0 --json").success().stdout;
    let svg = plot(&[("<a>&\"b\".json", ours.as_bytes()), ("native.txt", TABLE.as_bytes())])
        .ok()
        .unwrap();
    for text in ["WRITE latency", "Latency (µs)", "2 MiB", "<a>&\"b\", typical", "native, p99"] {
        assert!(texts(&svg).contains(&text.into()), "no {text:?} in {:?}", texts(&svg));
    }
}

#[test]
fn a_table_gives_the_same_chart_however_it_was_saved() {
    let chart = |bytes: &[u8]| plot(&[("table.txt", bytes)]).ok().unwrap();
    let utf16: Vec<u8> =
        format!("\u{feff}{TABLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        TABLE.replace('\n', "\r\n"),
        TABLE.to_uppercase(),
        TABLE.replace('\n', "\n\n"),
        format!("Run 3\n{TABLE}"),
    ];
    for variant in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(chart(&variant), chart(TABLE.as_bytes()));
    }
    assert_ne!(chart(TABLE.replace("2.50", "7.50").as_bytes()), chart(TABLE.as_bytes()));
}

#[test]
fn a_file_that_cannot_be_plotted_is_refused_with_its_cause() {
    for (contents, cause) in [
        (String::new(), "neither JSON nor a table"),
        (TABLE.replace("2.50", "2,50"), "line 4"),
        (r#"{"format": 99}"#.into(), "format 99"),
        ("{\"test\": ".into(), "--json"),
        ("format,test,bytes,t_typical_us\n1,write_lat,2,1.5\n2,,4,3.0\n".into(), "such as totals"),
    ] {
        plot(&[("file", contents.as_bytes())]).unwrap_err().fails(2, cause);
    }
}

/// Each file was saved by a release. None may ever change.
#[test]
fn results_of_every_format_still_open() {
    let saved = |name| fs::read(workspace().join("tests/e2e/saved").join(name)).unwrap();
    for (name, line, title) in [
        ("format-1-lat.json", "lat write", "WRITE latency"),
        ("format-1-bw.json", "bw write", "WRITE bandwidth"),
    ] {
        assert!(texts(&plot(&[(name, &saved(name))]).ok().unwrap()).contains(&title.into()));
        let old: serde_json::Value = serde_json::from_slice(&saved(name)).unwrap();
        let new = univerbs!("{line} -n 5 -d soft0 --json").success().json();
        for part in ["", "/settings", "/results/0"] {
            let fields = old.pointer(part).unwrap().as_object().unwrap().keys();
            fields.for_each(|field| {
                assert!(new.pointer(part).unwrap().get(field).is_some(), "{part}/{field} has gone")
            });
        }
    }
    let both = plot(&[("a", &saved("format-1-lat.json")), ("b", &saved("format-1-bw.json"))]);
    both.unwrap_err().fails(2, "plot them apart");
}
