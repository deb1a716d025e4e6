//! Path resolution without a subnet administrator: the cache that the proxy keeps for each guest,
//! and readers for the files from which ibacm preloads its own.

mod acm_options;
mod cache;
mod dump;
mod hosts;
mod lines;
mod load;
#[cfg(test)]
mod tests;

pub use acm_options::Sources;
pub use cache::{CacheEntry, PathCache, PortAddress, parse_lid};
pub use load::{Warn, load_hosts, load_options, load_paths, load_paths_from_lid};
