//! Exercises an image's files, input and variables. It starts in a directory that holds `in`, which
//! it may read, and `out`, which it may write.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec;

use hermit_app::fs::{self, File, Result};
use hermit_app::{env, println, stdin, thread};

hermit_app::entry!(main);

fn main() -> Result<()> {
    println!("{:?} {:?}", env::vars().collect::<vec::Vec<_>>(), env::var("UNSET"));
    println!("{:?}", fs::read_dir("in")?);
    copy("out/copy")?;
    change_names()?;
    let errors = [
        fs::read("secret").map(drop),
        fs::read("in/link-to-secret").map(drop),
        fs::read_to_string("in/data").map(drop),
        fs::write("in/data", ""),
        File::open("in/data")?.write_all(b"x"),
    ];
    errors.into_iter().for_each(|outcome| println!("{}", outcome.unwrap_err()));

    // With threads there is a scheduler, and the guest waits for its calls in another way.
    let reader = thread::spawn(|| stdin().read_to_end());
    copy("out/second-copy")?;
    println!("waiting for input");
    fs::write("out/input", reader.join()?)
}

/// Copies `in/data`, and its start through pages that are not neighbours.
fn copy(to: &str) -> Result<()> {
    let (from, start) = (File::open("in/data")?, hermit_app::memory::scattered(10_000));
    assert_eq!(from.read(start)?, start.len());
    File::create(to)?.write_all(start)?;
    File::append(to)?.write_all(&fs::read("in/data")?[start.len()..])?;
    assert_eq!(from.read_at(start, from.metadata()?.len - 3)?, 3);
    Ok(())
}

fn change_names() -> Result<()> {
    fs::create_dir("out/directory")?;
    let file = File::create("out/directory/old")?;
    file.write_all_at(b"end", 2)?;
    file.sync_all()?;
    fs::rename("out/directory/old", "out/directory/new")?;
    assert_eq!(fs::read_to_string("out/directory/new")?, "\0\0end");
    assert!(fs::metadata("out/directory")?.is_dir);
    assert_eq!(fs::remove_dir("out/directory").unwrap_err().errno(), 39);
    fs::remove_file("out/directory/new")?;
    fs::remove_dir("out/directory")
}
