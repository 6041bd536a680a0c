//! cgroup trees as fixture folders.

use std::fs;

use memweir_tracker::{SystemMemory, TotalSource};
use tempfile::TempDir;

use crate::M;

const V2_MOUNT: &str = "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n";
const V1_UNLIMITED: &str = "9223372036854771712";

fn v1_mount(root: &str) -> String {
    format!(
        "31 20 0:27 {root} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
         32 20 0:28 {root} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    )
}

/// A machine with 8 GiB of RAM, of which 6 are available.
struct Tree(TempDir);

impl Tree {
    fn new(memberships: &str, mounts: impl AsRef<[u8]>) -> Self {
        let mut meminfo = "MemTotal: 8388608 kB\nMemAvailable: 6291456 kB\n".to_owned();
        let others = "MemFree Buffers Cached SwapCached Active Inactive SwapTotal SwapFree Dirty \
                      Writeback Mapped Slab Committed_AS VmallocTotal VmallocUsed VmallocChunk";
        meminfo.extend(others.split(' ').map(|name| format!("{name}: 0 kB\n")));
        Self(TempDir::new().unwrap())
            .file("proc/meminfo", meminfo)
            .file("proc/self/cgroup", memberships)
            .file("proc/self/mountinfo", mounts)
    }

    fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    fn set(self, path: &str, contents: impl ToString) -> Self {
        self.file(&format!("sys/fs/cgroup/{path}"), contents.to_string() + "\n")
    }

    #[track_caller]
    fn assert_total(&self, mib: usize, file: Option<&str>) {
        let system = SystemMemory::read_under(self.0.path()).unwrap();
        let file = file.map(|file| self.0.path().join("sys/fs/cgroup").join(file));
        let source = file.map_or(TotalSource::Ram, TotalSource::Cgroup);
        assert_eq!((system.total_bytes, system.source), (mib * M, source));
    }

    fn available_mib(&self) -> usize {
        SystemMemory::read_under(self.0.path()).unwrap().available_bytes / M
    }
}

#[test]
fn version_2_takes_the_tightest_of_max_and_high_over_all_ancestors() {
    let tree = Tree::new("0::/pod/app\n", V2_MOUNT).set("pod/app/memory.max", 900 * M);
    tree.assert_total(900, Some("pod/app/memory.max"));
    let tree = tree.set("pod/app/memory.high", 800 * M);
    tree.assert_total(800, Some("pod/app/memory.high"));
    let tree = tree.set("pod/memory.max", 700 * M).set("other/memory.max", M);
    tree.assert_total(700, Some("pod/memory.max"));
}

#[test]
fn version_1_finds_a_tighter_parent_and_wins_where_both_are_mounted() {
    let mounts = V2_MOUNT.to_owned() + &v1_mount("/");
    Tree::new("5:cpu:/x\n4:memory:/pod/app\n0::/pod/app\n", mounts)
        .set("pod/app/memory.max", M)
        .set("memory/pod/app/memory.limit_in_bytes", V1_UNLIMITED)
        .set("memory/pod/app/memory.stat", format!("hierarchical_memory_limit {}", 512 * M))
        .set("memory/pod/memory.limit_in_bytes", 512 * M)
        .assert_total(512, Some("memory/pod/memory.limit_in_bytes"));
}

#[test]
fn a_container_sees_its_own_limit_and_that_of_a_hidden_ancestor() {
    let tree = Tree::new("4:memory:/docker/abc\n", v1_mount("/docker/abc"))
        .set("memory/memory.limit_in_bytes", 256 * M);
    tree.assert_total(256, Some("memory/memory.limit_in_bytes"));
    tree.set("memory/memory.stat", format!("hierarchical_memory_limit {}", 128 * M))
        .assert_total(128, Some("memory/memory.stat"));
}

#[test]
fn ram_is_the_total_without_a_tighter_limit() {
    let v2 = |limit: &str| Tree::new("0::/app\n", V2_MOUNT).set("app/memory.max", limit);
    let v1 = Tree::new("4:memory:/\n", v1_mount("/"));
    let v1 = v1.set("memory/memory.limit_in_bytes", V1_UNLIMITED);
    for tree in [v2("max"), v2("17179869184"), v2("rubbish"), v1, Tree::new("", "")] {
        tree.assert_total(8192, None);
        assert_eq!(tree.available_mib(), 6144);
    }
    assert!(SystemMemory::read_under(TempDir::new().unwrap().path()).is_err());
}

#[test]
fn an_oddly_named_mount_does_not_hide_the_limit() {
    let mounts = [b"40 20 8:1 / /mnt/\xff rw - ext4 /dev/sda rw\n", V2_MOUNT.as_bytes()].concat();
    Tree::new("0::/\n", mounts).set("memory.max", 64 * M).assert_total(64, Some("memory.max"));
}

#[test]
fn escaped_names_in_mountinfo_do_not_hide_the_limit() {
    // The last is a backslash before three digits, which must not be read as a second escape.
    let names = [
        ("a b", r"a\040b"),
        ("a\tb", r"a\011b"),
        (r"a\x2db", r"a\134x2db"),
        (r"a\040", r"a\134040"),
    ];
    for (name, escaped) in names {
        let mount =
            format!("30 20 0:26 /{escaped} /sys/fs/cgroup/{escaped} rw - cgroup2 none rw\n");
        let file = format!("{name}/my app/memory.max");
        Tree::new(&format!("0::/{name}/my app\n"), mount)
            .set(&file, 64 * M)
            .assert_total(64, Some(&file));
    }
}

#[test]
fn the_short_meminfo_of_gvisor_is_enough() {
    let meminfo = "MemTotal:        2097152 kB\nMemFree:          524288 kB\n";
    let tree = Tree::new("", "").file("proc/meminfo", meminfo);
    assert_eq!(tree.available_mib(), 512);
    let tree = tree.file("proc/meminfo", format!("{meminfo}MemAvailable:    1048576 kB\n"));
    tree.assert_total(2048, None);
    assert_eq!(tree.available_mib(), 1024);

    let tree = tree
        .file("proc/self/cgroup", "4:memory:/\n")
        .file("proc/self/mountinfo", v1_mount("/"))
        .set("memory/memory.limit_in_bytes", 256 * M);
    tree.assert_total(256, Some("memory/memory.limit_in_bytes"));
    assert!(SystemMemory::read_under(tree.file("proc/meminfo", "MemFree: 1 kB\n").0).is_err());
}

#[test]
fn reclaimable_slab_is_no_pressure() {
    let stat =
        format!("slab_reclaimable {}\nslab_unreclaimable {}\nslab {}", 600 * M, 100 * M, 700 * M);
    let v2 = Tree::new("0::/\n", V2_MOUNT)
        .set("memory.max", 1000 * M)
        .set("memory.current", 950 * M)
        .set("memory.stat", stat);
    let v1 = Tree::new("4:memory:/\n", v1_mount("/"))
        .set("memory/memory.limit_in_bytes", 1000 * M)
        .set("memory/memory.usage_in_bytes", 950 * M)
        .set("memory/memory.kmem.usage_in_bytes", 600 * M)
        .set("memory/memory.stat", "total_inactive_file 0");
    assert_eq!([v2.available_mib(), v1.available_mib()], [650, 650]);
}

#[test]
fn clean_page_cache_is_no_pressure() {
    let stat = |names: [&str; 3]| {
        let sizes = [700, 200, 50].map(|mib| mib * M);
        names.iter().zip(sizes).map(|(name, bytes)| format!("{name} {bytes}\n")).collect::<String>()
    };
    let v2 = Tree::new("0::/\n", V2_MOUNT)
        .set("memory.max", 1000 * M)
        .set("memory.current", 1000 * M)
        .set("memory.stat", stat(["inactive_file", "active_file", "file_dirty"]));
    let v1 = Tree::new("4:memory:/\n", v1_mount("/"))
        .set("memory/memory.limit_in_bytes", 1000 * M)
        .set("memory/memory.usage_in_bytes", 1000 * M)
        .set(
            "memory/memory.stat",
            stat(["total_inactive_file", "total_active_file", "total_dirty"]),
        );
    assert_eq!([v2.available_mib(), v1.available_mib()], [850, 850]);
}

#[test]
fn a_sibling_that_fills_the_parent_lowers_what_is_available() {
    let mut tree = Tree::new("0::/pod/app\n", V2_MOUNT);
    for (folder, limit_mib, used_mib) in [("pod/app", 500, 100), ("pod", 1000, 990)] {
        tree = tree
            .set(&format!("{folder}/memory.max"), limit_mib * M)
            .set(&format!("{folder}/memory.current"), used_mib * M)
            .set(&format!("{folder}/memory.stat"), "inactive_file 0");
    }
    assert_eq!(tree.available_mib(), 10);
}

#[test]
fn a_limit_that_cannot_be_read_is_an_error_and_not_the_absence_of_one() {
    let tree = Tree::new("0::/\n", V2_MOUNT).set("memory.max/a folder", "");
    assert!(SystemMemory::read_under(tree.0.path()).is_err());
}
