//! The peak bandwidth, in constant time and memory.

/// The best rate over consecutive stretches of a run, each timed from a post to a completion.
pub(crate) struct Peak {
    span: u64,
    /// When the present stretch began, and how many messages had been posted before it.
    stretch: Option<(u64, u64)>,
    messages_per_tick: f64,
}

impl Peak {
    /// A stretch holds at least `span` messages.
    pub fn new(span: u64) -> Self {
        Self { span, stretch: None, messages_per_tick: 0.0 }
    }

    #[inline(always)]
    pub fn before_post(&mut self, posted: u64, now: impl FnOnce() -> u64) {
        if self.stretch.is_none() {
            self.stretch = Some((now(), posted));
        }
    }

    #[inline(always)]
    pub fn after_completions(&mut self, completed: u64, now: impl FnOnce() -> u64) {
        if let Some((began, before)) = self.stretch
            && completed >= before.saturating_add(self.span)
        {
            let rate = (completed - before) as f64 / now().saturating_sub(began).max(1) as f64;
            (self.stretch, self.messages_per_tick) = (None, self.messages_per_tick.max(rate));
        }
    }

    /// Starts again, and returns the best rate so far.
    pub fn take(&mut self) -> f64 {
        core::mem::replace(self, Self::new(self.span)).messages_per_tick
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_the_best_stretch() {
        let (mut peak, mut now, mut count) = (Peak::new(10), 60 * 3600 * 3_000_000_000, 1 << 33);
        for ticks_per_message in [8, 2, 4] {
            for _ in 0..10 {
                peak.before_post(count, || now);
                (now, count) = (now + ticks_per_message, count + 1);
                peak.after_completions(count, || now);
            }
        }
        assert_eq!([peak.take(), peak.take()], [0.5, 0.0]);
    }
}
