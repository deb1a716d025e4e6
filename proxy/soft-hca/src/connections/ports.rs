//! The table of bound addresses, which all guests share. Its rules are those of Linux.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;

use univerbs_device::{CmId, Errno, Error, GuestId, PortSpace, Result};

/// With this many each, the proxy's 256 guests together still leave a port from 1,024 on free.
const MAX_BINDINGS_PER_GUEST: usize = 250;
/// Port 0 picks one of these while any is free, so as to stay clear of servers' fixed ports.
pub const FIRST_EPHEMERAL_PORT: u16 = 1 << 15;
const OTHER_UNPRIVILEGED_PORTS: Range<u16> = 1024..FIRST_EPHEMERAL_PORT;

/// One identifier's claim on an address.
#[derive(Clone, Copy)]
pub struct Binding {
    pub id: CmId,
    pub guest: GuestId,
    pub address: SocketAddr,
    pub reuse_address: bool,
    pub af_only: bool,
    pub listens: bool,
}

impl Binding {
    fn has_family_of(&self, address: SocketAddr) -> bool {
        self.address.is_ipv4() == address.is_ipv4()
    }

    fn covers(&self, address: SocketAddr) -> bool {
        let ip = self.address.ip();
        ip == address.ip() || ip.is_unspecified() && (self.has_family_of(address) || !self.af_only)
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|binding| binding.address.ip());
        let shares = |binding: &Self| binding.reuse_address && !binding.listens;
        let keeps_to_family = |binding: &Self| binding.af_only || binding.address.is_ipv4();
        let apart =
            ours.is_ipv4() != theirs.is_ipv4() && keeps_to_family(self) && keeps_to_family(other);
        let overlaps = ours == theirs || ours.is_unspecified() || theirs.is_unspecified();
        self.id != other.id && overlaps && !apart && !(shares(self) && shares(other))
    }
}

#[derive(Default)]
pub struct Ports {
    bindings: HashMap<(PortSpace, u16), Vec<Binding>>,
    counts: HashMap<GuestId, usize>,
    /// The search for a free port starts after this one, so that ports are reused late.
    last_picked: u16,
}

impl Ports {
    /// Enters `binding`, and returns its address with the port that it got.
    pub fn bind(&mut self, space: PortSpace, mut binding: Binding) -> Result<SocketAddr> {
        if self.counts.get(&binding.guest) == Some(&MAX_BINDINGS_PER_GUEST) {
            let hint = format!("a guest binds at most {MAX_BINDINGS_PER_GUEST} addresses on soft0");
            return Err(Error::new(Errno::EADDRNOTAVAIL, hint));
        }
        if binding.address.port() == 0 {
            binding.address.set_port(self.pick_port(space)?);
        }
        self.check(space, &binding)?;
        self.bindings.entry((space, binding.address.port())).or_default().push(binding);
        *self.counts.entry(binding.guest).or_default() += 1;
        Ok(binding.address)
    }

    /// Changes the options of a binding, or makes it listen, unless it would then conflict.
    pub fn update(&mut self, space: PortSpace, binding: Binding) -> Result<()> {
        self.check(space, &binding)?;
        let bindings = self.bindings.get_mut(&(space, binding.address.port())).into_iter();
        bindings.flatten().filter(|old| old.id == binding.id).for_each(|old| *old = binding);
        Ok(())
    }

    /// Removes the binding of `id` at `port`, if there is one.
    pub fn release(&mut self, space: PortSpace, port: u16, id: CmId) {
        let Some(bindings) = self.bindings.get_mut(&(space, port)) else { return };
        if let Some(index) = bindings.iter().position(|binding| binding.id == id) {
            self.counts.entry(bindings.swap_remove(index).guest).and_modify(|count| *count -= 1);
        }
        if bindings.is_empty() {
            self.bindings.remove(&(space, port));
        }
    }

    /// The listener at `address`, or else one at a wildcard that covers it.
    pub fn listener_at(&self, space: PortSpace, address: SocketAddr) -> Option<CmId> {
        self.at(space, address.port())
            .filter(|binding| binding.listens && binding.covers(address))
            .max_by_key(|binding| binding.has_family_of(address))
            .map(|found| found.id)
    }

    pub fn is_bound(&self, space: PortSpace, address: SocketAddr) -> bool {
        self.at(space, address.port()).any(|binding| binding.covers(address))
    }

    fn at(&self, space: PortSpace, port: u16) -> impl Iterator<Item = &Binding> {
        self.bindings.get(&(space, port)).into_iter().flatten()
    }

    fn check(&self, space: PortSpace, binding: &Binding) -> Result<()> {
        if self.at(space, binding.address.port()).any(|other| binding.conflicts_with(other)) {
            let hint = format!("{} is in use: choose another port", binding.address);
            return Err(Error::new(Errno::EADDRINUSE, hint));
        }
        Ok(())
    }

    fn pick_port(&mut self, space: PortSpace) -> Result<u16> {
        let ephemeral = (1..=FIRST_EPHEMERAL_PORT)
            .map(|offset| self.last_picked.wrapping_add(offset) | FIRST_EPHEMERAL_PORT);
        self.last_picked = ephemeral
            .chain(OTHER_UNPRIVILEGED_PORTS)
            .find(|&port| !self.bindings.contains_key(&(space, port)))
            .ok_or_else(|| Error::new(Errno::EADDRNOTAVAIL, "soft0 has no free port"))?;
        Ok(self.last_picked)
    }
}
