//! What is built on the library: another kernel, and IP.

use harness::{Service, hermit_os_image, start, univerbs};

use crate::machine::Guest::Qemu;
use crate::programs::typical;
use crate::sheet::{Sheet, Target};

pub fn hermit_os(sheet: &mut Sheet) {
    let image = hermit_os_image("latency");
    for verb in ["write", "send"] {
        let line = format!("lat {verb} -n 200000");
        let own =
            sheet.measure(&format!("`lat {verb}` on hermit-app, µs"), || typical(Qemu, &line));
        let other = sheet.measure(&format!("`lat {verb}` on Hermit OS, µs"), || {
            typical(Qemu, &format!("{line} --image {image}"))
        });
        sheet.ratio(&format!("`lat {verb}`: Hermit OS / hermit-app"), other / own, Target::None);
    }
}

pub fn ipoib(sheet: &mut Sheet) {
    let [datagram, connected] = ["datagram", "connected"].map(|mode| {
        let service = Service::start("-d soft0");
        let guest = format!("run @ip-peer --accel tcg --proxy {} -- {mode}", service.socket);
        let mut server = start!("{guest} 10.0.0.1/24");
        server.wait_for("ready");
        let printed = univerbs!("{guest} 10.0.0.2/24 10.0.0.1 128").success().stdout;
        let speed = printed.split(" MiB/s").next().and_then(|start| start.rsplit(' ').next());
        sheet.figure(&format!("TCP in {mode} mode, MiB/s"), speed.unwrap().parse::<f64>().unwrap())
    });
    sheet.ratio("TCP: connected / datagram", connected / datagram, Target::None);
}
