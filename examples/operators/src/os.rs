//! The only module that names the system's own interfaces: unnamed files, and error numbers.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RawMode};
use rustix::io::Errno;

const UNNAMED: Option<OFlags> = cfg_select! {
    target_os = "linux" => { Some(OFlags::TMPFILE) }
    _ => { None }
};

/// Creates a file without a name in `folder`. `None` if that fails, or if [`link`] could not name it.
pub(crate) fn create_unnamed(folder: &Path, mode: u32) -> Option<File> {
    let flags = UNNAMED? | OFlags::WRONLY | OFlags::CLOEXEC;
    let file =
        File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(mode as RawMode)).ok()?);
    Path::new(&descriptor_path(&file)).exists().then_some(file)
}

/// Gives an unnamed file its name. It fails if `name` exists.
pub(crate) fn link(file: &File, name: &Path) -> io::Result<()> {
    Ok(rustix::fs::linkat(CWD, descriptor_path(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// The error's message, with the limit that was reached, if one was.
pub(crate) fn explain(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE) => format!("{error}; raise the limit on open files (ulimit -n)"),
        Some(Errno::FBIG) => format!("{error}; raise the limit on file size (ulimit -f)"),
        Some(Errno::NOSPC) => format!("the disk is full: {error}"),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_told_from_a_limit_on_file_size() {
        let [full, too_large] = [Errno::NOSPC, Errno::FBIG].map(|errno| explain(&errno.into()));
        assert!(full.starts_with("the disk is full") && !full.contains("limit"), "{full}");
        assert!(too_large.ends_with("(ulimit -f)") && !too_large.contains("full"), "{too_large}");
    }
}
