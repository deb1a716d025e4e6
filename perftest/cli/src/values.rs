//! The values that flags take, as perftest's users write them.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Verb {
    Send,
    Write,
    Read,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum Limiter {
    Hw,
    Sw,
    #[value(hide = true)]
    Pp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum RateUnit {
    #[value(name = "M")]
    Mebibytes,
    #[value(name = "g")]
    Gigabits,
    #[value(name = "p")]
    Messages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

/// A decimal number, or a hexadecimal one after `0x`.
fn parse_integer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// A parser of the whole numbers in `range`.
pub fn number<T: TryFrom<u64>>(
    range: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |text| {
        let number = parse_integer(text.trim()).filter(|number| range.contains(number));
        number.and_then(|number| number.try_into().ok()).ok_or_else(|| {
            format!("expected a whole number from {} to {}", range.start(), range.end())
        })
    }
}

pub fn parse_message_size(text: &str) -> Result<u32, &'static str> {
    let with_unit = || parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    // A fraction of a byte would be rounded without a word to the user.
    let size = parse_integer(text).or_else(with_unit).filter(|_| !text.contains('.'));
    (size.filter(|size| (1..=1 << 31).contains(size)).map(|size| size as u32))
        .ok_or("a message has from 1 to 2^31 bytes, written as in 4096, 4K, 8M or 0x1000")
}

pub fn parse_transport(text: &str) -> Result<perftest::Transport, String> {
    match text.to_uppercase().as_str() {
        "RC" => Ok(perftest::Transport::Rc),
        "UC" => Ok(perftest::Transport::Uc),
        "UD" => Ok(perftest::Transport::Ud),
        lacking @ ("XRC" | "DC" | "SRD" | "RAWETH") => {
            Err(format!("{lacking} is unsupported: use RC, UC or UD"))
        }
        _ => Err("the transports are RC, UC and UD".into()),
    }
}

pub fn parse_positive(text: &str) -> Result<f64, &'static str> {
    parse_not_negative(text)
        .ok()
        .filter(|value| value.is_normal())
        .ok_or("expected a number above zero")
}

pub fn parse_not_negative(text: &str) -> Result<f64, &'static str> {
    (text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0))
        .ok_or("expected a number that is not negative")
}

/// perftest's form, which is 16 bytes with colons between them, or that of an IPv6 address.
pub fn parse_group(text: &str) -> Result<Ipv6Addr, &'static str> {
    let byte = |text| u8::try_from(parse_integer(text)?).ok();
    let bytes = text.split(':').map(byte).collect::<Option<Vec<_>>>();
    let gid = bytes.and_then(|bytes| <[u8; 16]>::try_from(bytes).ok()).map(Ipv6Addr::from);
    gid.or_else(|| text.parse().ok()).filter(Ipv6Addr::is_multicast).ok_or(
        "expected a multicast GID, as in 255:1:0:0:0:2:201:133:0:0:0:0:0:0:0:1 or ff01:0:2:c985::1",
    )
}
