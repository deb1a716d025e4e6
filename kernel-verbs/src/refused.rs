//! A post that failed, and gives its buffers back.

use crate::error::{Error, PostError};
use crate::memory::Buffers;
use crate::raw::SgList;

/// A request that was not posted, with the buffers that it took.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
#[doc(alias = "bad_wr")]
pub struct Refused {
    /// Why.
    pub error: PostError,
    /// Its index in the list. Earlier requests were posted; this one and later ones were not.
    pub index: usize,
    /// The exclusive buffers of all that were not posted, in order.
    pub buffers: Buffers,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

impl Refused {
    #[inline(always)]
    pub(crate) fn new(error: PostError, memory: impl SgList) -> Self {
        core::hint::cold_path();
        Self { error, index: 0, buffers: Buffers(memory.into_segments()) }
    }
}
