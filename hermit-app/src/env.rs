//! The variables that `--env` sets. The host's own do not reach the guest.

/// Each variable's name and value, in the order of the command line.
pub fn vars() -> impl Iterator<Item = (&'static str, &'static str)> + Clone {
    crate::layout::variables().split_terminator('\0').filter_map(|entry| entry.split_once('='))
}

/// The value of the variable `name`, if it is set.
pub fn var(name: &str) -> Option<&'static str> {
    vars().find_map(|(candidate, value)| (candidate == name).then_some(value))
}
