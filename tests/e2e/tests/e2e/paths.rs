//! The path cache, and `univerbs resolve`.

use std::fmt::Write;
use std::process::Command;

use harness::*;
use serde_json::json;
use univerbs_device::*;

fn in_fabric(line: &str) -> Finished {
    run(command(line).current_dir(workspace().join("tests/e2e/fabric")))
}

#[test]
fn a_name_an_address_a_gid_and_a_lid_lead_to_one_path() {
    let expected =
        json!({"dlid": 8, "dgid": "fe80::275:7662:0:8", "sl": 5, "mtu": 512, "rate_gbps": 2.5});
    for destination in ["node2", "NODE2", "192.0.2.8", "FE80:0::275:7662:0:8", "8", "0x0008"] {
        for files in
            ["--route-data paths.dump --hosts ibacm_hosts.data", "--acm-options ibacm_opts.cfg"]
        {
            assert_eq!(
                in_fabric(&format!("resolve {files} --from 4 {destination} --json"))
                    .success()
                    .json(),
                expected
            );
        }
        let guest = in_fabric(&format!(
            "run @resolve -d soft0 --acm-options ibacm_opts.cfg -- {destination}"
        ));
        assert_eq!(
            guest.success().stdout,
            format!("{destination}: LID 8, GID fe80::275:7662:0:8, SL 5, MTU 512\n")
        );
    }
}

#[test]
fn what_cannot_be_resolved_gives_its_reason() {
    for (destination, cause) in [
        ("12", "LID 12 is unreachable, as"),
        ("13", "unknown"),
        ("nobody", "--hosts"),
        ("stranger", "GID fe80::99"),
    ] {
        in_fabric(&format!("resolve --acm-options ibacm_opts.cfg --from 4 {destination}"))
            .fails(1, cause);
        in_fabric(&format!(
            "run @resolve -d soft0 --guest process --acm-options ibacm_opts.cfg -- {destination}"
        ))
        .fails(1, cause);
    }
    in_fabric("run @resolve -d soft0 --guest process -- 4").fails(1, "--route-data");
    for (flags, cause) in [
        ("--from 4", "give --route-data"),
        ("--from 5 --route-data paths.dump", "no port with base LID 5"),
        ("--from 4 --route-data ibacm_hosts.data", "no path record dump"),
        ("--from 4 --route-data paths.dump --hosts ibacm_opts.cfg", "line 1: expected a name"),
        ("--from 4 --route-data /dev/zero", "no text file"),
        ("--from 4 --route-data missing", "No such file"),
    ] {
        in_fabric(&format!("resolve {flags} 8")).fails(2, cause);
    }
}

#[test]
fn route_data_changes_the_path_of_queue_pairs_and_address_handles() {
    let path = |flags: &str| {
        let spy = Spy::default();
        let report = in_fabric(&format!("lat send -n 5 --json --proxy {} {flags}", spy.socket))
            .success()
            .json();
        let record = spy.record();
        let change = record.changes.iter().find(|(_, mask)| mask.contains(QpAttrMask::ADDRESS));
        let address = change.map_or_else(|| record.addresses[0], |(attr, _)| attr.address);
        let mtu = report["settings"]["mtu"].as_u64().unwrap() as u32;
        assert!(
            change.is_none_or(|(attr, _)| attr.path_mtu.bytes() == mtu)
                && report["settings"]["sl"] == address.sl
        );
        (address.sl, mtu, address.static_rate)
    };
    assert_eq!(path(""), (0, 4096, 0));
    for flags in ["", "-R", "-c UD"] {
        assert_eq!(path(&format!("--route-data paths.dump {flags}")), (3, 1024, 7), "{flags}");
    }
    assert_eq!(path("--route-data paths.dump --guests 2"), (5, 512, 2));
    assert_eq!(path("--route-data paths.dump -S 1 -m 2048"), (1, 2048, 7));
}

/// The rows of all 2,000 ports would not fit the limit on memory.
#[test]
fn of_four_million_rows_only_the_sources_are_kept() {
    let rows =
        (1..=2000).fold(String::new(), |rows, lid| rows + &format!("0x{lid:04X} : 1  : 4   : 7\n"));
    let (file, mut dump) = (tempfile::NamedTempFile::new().unwrap(), String::new());
    (1..=2000).for_each(|lid| {
        writeln!(dump, "Channel Adapter 0x{lid:016x}, base LID {lid}, port 1\n{rows}").unwrap()
    });
    std::fs::write(&file, dump).unwrap();
    let mut limited = Command::new("prlimit");
    limited
        .arg("--data=8000000")
        .arg(binary())
        .args("resolve --from 1999 2000 --route-data".split(' '))
        .arg(file.path());
    assert_eq!(
        run(&mut limited).success().stdout,
        "LID 2000, GID fe80::7d0, SL 1, MTU 2048, 40 Gbit/s\n"
    );
}
