//! Standard input that may or may not be meant for the program.
//!
//! A shell's pipeline may take any time to write its first byte. But a program that starts gruffle, such as
//! `ssh` or a CI runner, often leaves it a pipe that it never writes to or closes.

use std::io::{self, BufRead};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use super::input;

const PATIENCE: Duration = Duration::from_secs(5);

/// Reads standard input to its end, unless it stays silent and no other command of a pipeline can write to it.
pub fn read_if_written() -> Result<Option<String>> {
    let (sender, first_byte) = mpsc::channel();
    // The bytes stay in the buffer of `Stdin`, and an error comes again with the read that follows.
    thread::spawn(move || sender.send(io::stdin().lock().fill_buf().is_ok()));
    if first_byte.recv_timeout(PATIENCE).is_err() {
        // The writer may have written and left while the processes were searched.
        if !may_have_writer() && first_byte.try_recv().is_err() {
            warn!(
                "standard input is open but silent, so it is left out: `-f -` waits for it, and `< /dev/null` skips this wait"
            );
            return Ok(None);
        }
        info!("waiting for standard input");
    }
    input::read_stdin().map(Some)
}

/// Whether a process other than this one and its ancestors may hold the writing end of standard input.
#[cfg(target_os = "linux")]
fn may_have_writer() -> bool {
    use std::fs;
    use std::iter::successors;
    use std::os::unix::fs::PermissionsExt;

    let Ok(pipe) = fs::read_link("/proc/self/fd/0") else { return true };
    let Ok(processes) = fs::read_dir("/proc") else { return true };
    // A process's name, in parentheses, is followed by its state, its parent and its group.
    let stat_field = |id: u32, index: usize| {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        stat.rsplit_once(')')?.1.split_whitespace().nth(index).map(str::to_owned)
    };
    let own_id = std::process::id();
    let ancestors: Vec<u32> = successors(Some(own_id), |&id| stat_field(id, 1)?.parse().ok()).collect();
    // A descriptor's link has the permissions that the descriptor was opened with.
    let is_writing_end = |link: fs::DirEntry| {
        fs::read_link(link.path()).is_ok_and(|target| target == pipe)
            && link.metadata().is_ok_and(|link| link.permissions().mode() & 0o600 == 0o200)
    };
    let ids = processes.flatten().filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    ids.filter(|id| !ancestors.contains(id)).any(|id| match fs::read_dir(format!("/proc/{id}/fd")) {
        Ok(links) => links.flatten().any(is_writing_end),
        // A command such as `sudo` hides its descriptors, but shares its pipeline's process group.
        // A zombie hides them too, and has none.
        Err(_) => {
            stat_field(id, 2) == stat_field(own_id, 2) && stat_field(id, 0).is_some_and(|state| state != "Z")
        }
    })
}

/// Other systems do not list a pipe's ends, and a wait loses no text.
#[cfg(not(target_os = "linux"))]
fn may_have_writer() -> bool {
    true
}
