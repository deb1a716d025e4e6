#![no_std]
#![no_main]

use kernel_verbs::{Context, Result};

hermit_app::entry!(main);

fn main() -> Result<()> {
    let context = Context::open()?;
    for word in hermit_app::args() {
        let echo = app::write_to_ourselves(&context, word.as_bytes())?;
        hermit_app::println!("{} wrote {}", context.device().name(), echo.escape_ascii());
    }
    Ok(())
}
