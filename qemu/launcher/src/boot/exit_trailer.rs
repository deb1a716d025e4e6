//! Hermit OS ends its output with a count of interrupts and a line that gives the exit status.
//! This module separates that trailer from what the program has printed.

const STATISTICS: &[u8] = b"Number of interrupts\n";
const STATUS: &str = "exit status ";
/// An unfinished line is passed on once it is this long.
const MAX_HELD_BACK: usize = 4096;

#[derive(Default)]
pub struct ExitTrailer {
    /// An unfinished line, or what would be the trailer if nothing else followed.
    pub held_back: Vec<u8>,
}

impl ExitTrailer {
    /// Takes more output, and gives what has turned out to be the program's.
    pub fn filter(&mut self, output: &[u8]) -> Vec<u8> {
        self.held_back.extend(output);
        let text = &self.held_back;
        let after_last_line = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let is_kernels =
            |line: &[u8]| line.starts_with(b"[") || line.starts_with(STATUS.as_bytes());
        let starts_trailer = |start: &usize| {
            let rest = &text[*start..after_last_line];
            let counts = rest.strip_prefix(STATISTICS);
            counts
                .is_some_and(|counts| counts.split_inclusive(|&byte| byte == b'\n').all(is_kernels))
                || status_in(rest).is_some()
        };
        let start = (0..after_last_line).find(starts_trailer).unwrap_or(after_last_line);
        let end = if text.len() - start > MAX_HELD_BACK { text.len() } else { start };
        self.held_back.drain(..end).collect()
    }

    /// The exit status, if the output has ended with one.
    pub fn status(&self) -> Option<u8> {
        status_in(self.held_back.split_inclusive(|&byte| byte == b'\n').next_back()?)
    }
}

fn status_in(line: &[u8]) -> Option<u8> {
    let number = str::from_utf8(line.strip_prefix(STATUS.as_bytes())?).ok()?.strip_suffix('\n')?;
    number.parse::<i32>().ok().map(|status| status as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_trailer_is_removed_however_the_output_is_split() {
        let own = "exit status 9\nNumber of interrupts\nare none of this program's business";
        let all = format!("{own}Number of interrupts\n[0][FPU]: 1\nexit status 3\n");
        for size in 1..=all.len() {
            let mut trailer = ExitTrailer::default();
            let passed: Vec<_> =
                all.as_bytes().chunks(size).flat_map(|piece| trailer.filter(piece)).collect();
            assert_eq!((&*passed, trailer.status()), (own.as_bytes(), Some(3)), "{size}");
        }
    }
}
