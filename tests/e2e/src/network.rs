//! A network with no way out, for programs that others wrote.

use std::fs;
use std::process::Command;

use crate::{Running, spawn};

/// Namespaces in which each port is free. Programs that ignore loopback find 192.0.2.1, on a cable
/// whose other end is in there too.
pub struct PrivateNetwork(Running);

impl Default for PrivateNetwork {
    fn default() -> Self {
        let script = "ip link add near type veth peer name far
            ip address add 192.0.2.1/24 dev near
            for link in lo near far; do ip link set $link up; done
            echo ready
            exec sleep infinity";
        let mut unshare = Command::new("unshare");
        let mut holder =
            spawn(unshare.args(["--map-root-user", "--mount", "--net", "sh", "-ec", script]));
        holder.wait_for("ready");
        Self(holder)
    }
}

impl PrivateNetwork {
    /// The same program, arguments and variables as in `command`, inside the network.
    pub fn enter(&self, command: &Command) -> Command {
        let mut inside = Command::new("nsenter");
        inside.args(["--target", &self.0.id().to_string(), "--user", "--mount", "--net"]);
        inside.args(["--preserve-credentials", "--wd=."]).arg(command.get_program());
        inside.args(command.get_args());
        inside.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        inside
    }

    /// Whether any TCP socket listens in it.
    pub fn has_tcp_listener(&self) -> bool {
        ["tcp", "tcp6"].iter().any(|table| {
            let sockets = fs::read_to_string(format!("/proc/{}/net/{table}", self.0.id()));
            sockets.unwrap_or_default().contains(" 0A ")
        })
    }
}
