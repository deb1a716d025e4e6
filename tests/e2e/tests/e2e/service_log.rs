//! A service whose log cannot be written, and clients that it cannot take.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::process::{Child, Stdio};

use harness::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use univerbs_proxy::client::Connection;

/// A service on soft0 whose standard error is the test's choice.
struct Logging {
    process: Child,
    socket: String,
    _directory: TempDir,
}

impl Logging {
    fn to(log: impl Into<Stdio>) -> Self {
        let directory = TempDir::new().unwrap();
        let socket = directory.path().join("proxy").display().to_string();
        let mut command = command(&format!("proxy -d soft0 --socket {socket}"));
        let process = command.stderr(log).spawn().unwrap();
        eventually("it serves", || Connection::open(socket.as_ref()).is_ok());
        Self { process, socket, _directory: directory }
    }

    /// Each guest makes two lines.
    fn serve_guests(&self, count: usize) {
        (0..count).for_each(|_| drop(RawGuest::greeted(&self.socket)));
    }

    fn assert_it_serves_counts_its_losses_and_stops(mut self) {
        let socket = &self.socket;
        univerbs!("lat send -n 10 --verify --guest process --proxy {socket}").success();
        let status = || univerbs!("proxy --status --socket {socket}").success().stdout;
        eventually("it counts", || status().contains("lines could not be written to the log"));
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        eventually("it stops", || self.process.try_wait().unwrap().is_some());
        assert_eq!(self.process.wait().unwrap().code(), Some(0));
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A pipe that holds one page, so that few guests fill it.
fn small_pipe() -> (io::PipeReader, io::PipeWriter) {
    let (reader, writer) = io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(writer.as_fd(), 4096).unwrap();
    (reader, writer)
}

#[test]
fn the_service_outlives_a_log_that_is_full_or_closed() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    Logging::to(full).assert_it_serves_counts_its_losses_and_stops();
    let (reader, closed) = small_pipe();
    drop(reader);
    Logging::to(closed).assert_it_serves_counts_its_losses_and_stops();
}

#[test]
fn the_service_outlives_a_log_that_nobody_reads() {
    let (_unread, writer) = small_pipe();
    let service = Logging::to(writer);
    service.serve_guests(600);
    service.assert_it_serves_counts_its_losses_and_stops();
}

#[test]
fn a_log_that_is_read_again_says_how_many_lines_it_lost() {
    let (reader, writer) = small_pipe();
    let service = Logging::to(writer);
    service.serve_guests(600);
    let lines = BufReader::new(reader).lines();
    let reading = std::thread::spawn(move || {
        let mut lines = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        lines.find(|line| line["message"] == "dropped")
    });
    eventually("the loss is logged", || reading.is_finished());
    assert!(reading.join().unwrap().unwrap()["lines"].as_u64() > Some(0));
}

#[test]
fn a_client_over_the_limit_of_connections_is_told_so_and_so_is_the_log() {
    let mut service = Service::start("-d soft0");
    let open = |_| Connection::open(service.socket.as_ref());
    let mut held = Vec::new();
    eventually("320 are open", || {
        held.extend((held.len()..320).map_while(|count| open(count).ok()));
        held.len() == 320
    });
    let line = format!("lat send -n 5 --guest process --proxy {}", service.socket);
    univerbs!("{line}").fails(1, "its limit of 320 connections");
    service.process.wait_for("refusing connections");
    drop(held);
    eventually("it takes clients again", || univerbs!("{line}").status.success());
}

#[test]
fn a_socket_that_the_user_may_not_open_is_named_as_such() {
    let (service, user) = (Service::start("-d soft0 --socket-mode 000"), OrdinaryUser::default());
    let mut command = user.command(user.install(binary()));
    run(command.args(["lat", "send", "--proxy", &service.socket]))
        .fails(1, "you may not open the socket");
}
