use std::net::Ipv6Addr;

use anyhow::Result;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::dump::{Dump, guid_in};
use crate::lines::Warnings;
use crate::{CacheEntry, PortAddress, Sources, acm_options, hosts};

fn gid_of(lid: u16) -> Ipv6Addr {
    Ipv6Addr::new(0xfe80, 0, 0, 0, 2, 0xc903, 0, lid)
}

fn paths(text: &[u8], lid: u16) -> Result<(Vec<CacheEntry>, Vec<String>)> {
    let mut warnings = Warnings::default();
    let dump = Dump::read(text, |other, _| other == lid, &mut warnings)?;
    let paths = dump.paths_from(&PortAddress { number: 1, lid, gid: gid_of(lid) })?;
    Ok((paths, warnings.into_lines().collect()))
}

fn header(lid: u16) -> String {
    format!(
        "Channel Adapter {:#018x}, base LID {lid}, \"n # {lid}\", port 1\n",
        guid_in(gid_of(lid))
    )
}

/// `text` as some editor or tool might have saved it.
fn resaved(text: &str, way: u8) -> Vec<u8> {
    let ways: [fn(&str) -> String; 6] = [
        |text| text.replace(' ', " \t"),
        |text| text.replace('\n', " \n\n  "),
        |text| format!("Saved on Monday\n{text}"),
        |text| text.trim_end().into(),
        |text| text.replace('\n', "\r\n"),
        |text| text.replace("\r\n", "\r"),
    ];
    let chosen = (0..).zip(ways).filter(|(bit, _)| way >> bit & 1 == 1);
    let text = chosen.fold(text.to_owned(), |text, (_, change)| change(&text));
    match way >> 6 {
        0 => text.into(),
        1 => format!("\u{feff}{text}").into(),
        2 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => text.to_uppercase().into(),
    }
}

const WORDS: &str = "(Switch|Channel Adapter|0x[0-9a-f]{0,18}|base LID|[0-9]{1,6}|UNREACHABLE|fe80::1|\
                     route_preload|addr_data_file|[ :,#\"=\n\ré]){0,40}";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_dump_gives_its_rows_however_it_was_saved(
        rows in btree_map(1..0xc000_u16, proptest::option::of((0..16_u8, 1..=5_u8, 2..=24_u8)), 1..12),
        source: prop::sample::Index,
        way: u8,
    ) {
        let from = *rows.keys().nth(source.index(rows.len())).unwrap();
        let row = |lid: u16, codes: Option<_>| match codes {
            Some((sl, mtu, rate)) => format!("0x{lid:04X} : {sl:<2} : {mtu:<3} : {rate:<4}\n"),
            None => format!("0x{lid:04X} : UNREACHABLE\n"),
        };
        let block = |&port: &u16| {
            let codes = |codes| if port == from { codes } else { Some((9, 1, 2)) };
            let rows: String = rows.iter().map(|(&lid, &own)| row(lid, codes(own))).collect();
            format!("{}# LID  : SL : MTU : RATE\n{rows}\n", header(port))
        };
        let expected = rows.iter().map(|(&dlid, codes)| CacheEntry::Path {
            port: 1, dlid, dgid: gid_of(dlid), codes: codes.map(Into::into),
        });
        let text = resaved(&rows.keys().map(block).collect::<String>(), way);
        prop_assert_eq!(paths(&text, from).unwrap().0, expected.collect::<Vec<_>>());
    }

    #[test]
    fn a_hosts_file_gives_its_lines_however_it_was_saved(hosts in vec(("[A-Z0-9.-]{1,31}", any::<u16>()), 1..9), way: u8) {
        let text: String = hosts.iter().map(|(name, lid)| format!("{name} {} # note\n", gid_of(*lid))).collect();
        let expected: Vec<_> = hosts.into_iter().map(|(name, lid)| CacheEntry::Host(name, gid_of(lid))).collect();
        prop_assert_eq!(hosts::read(&*resaved(&text, way), &mut Warnings::default()).unwrap(), expected);
    }

    #[test]
    fn options_name_their_files_however_they_were_saved(way: u8, old_spelling: bool) {
        let format = if old_spelling { "path_rec_fmt full_opensm_v1" } else { "route_preload = opensm_full_v1" };
        let text = format!("log_level 0\n{format} # on\nroute_data_file \"A#1\"\naddr_data_file /B\n");
        let sources = acm_options::read(&*resaved(&text, way), "/etc".as_ref()).unwrap();
        prop_assert_eq!(sources, Sources { route_data: Some("/etc/A#1".into()), hosts: None });
    }

    #[test]
    fn any_text_is_read_or_refused_with_its_line(text in WORDS) {
        let text = header(1) + &text;
        let outcomes = [
            paths(text.as_bytes(), 1).err(),
            hosts::read(text.as_bytes(), &mut Warnings::default()).err(),
            acm_options::read(text.as_bytes(), "/".as_ref()).err(),
        ];
        for error in outcomes.into_iter().flatten() {
            prop_assert!(error.to_string().starts_with("line "), "{error:#}");
        }
    }
}

#[test]
fn rows_that_ibacm_skips_are_skipped_with_a_warning() {
    let rows = "0x0001 : 19 : 4 : 7\n0x0002 : 0 : 4\n0x0003 : 0 : 4 : 7\n0xFFFF : 0 : 4 : 7\n0x0001 : 0 : 1 : 2\n";
    let text = [header(1), rows.into(), header(2), header(2), header(0xffff)].concat();
    let (paths, warnings) = paths(text.as_bytes(), 1).unwrap();
    assert_eq!(
        paths,
        [CacheEntry::Path { port: 1, dlid: 1, dgid: gid_of(1), codes: Some([3, 4, 7]) }]
    );
    let lines: Vec<_> = warnings.iter().map(|warning| warning.split(' ').nth(1).unwrap()).collect();
    assert_eq!(lines, ["3", "6", "8", "9", "4", "5"]);
}

#[test]
fn a_dump_that_cannot_be_used_is_refused_with_its_line_and_cause() {
    for (rest, cause) in [
        ("\r\n0x0001 : 0 : 2048 : 7", "line 3: the MTU \"2048\""),
        ("0x0001 : 0 : 4 : 40", "line 2: the rate \"40\""),
        ("0x0001 : x : 4 : 7", "line 2: the SL \"x\""),
        ("Switch 0xZZ, base LID 2", "line 2: a port's header"),
        ("\0", "line 2 has a zero byte"),
        (&"x".repeat(2 << 20), "line 2 is over"),
    ] {
        let error = format!("{:#}", paths((header(1) + rest).as_bytes(), 1).unwrap_err());
        assert!(error.starts_with(cause), "{error}");
    }
}
