"""Boots Debian's kernel in QEMU, with software emulation and no network.

It changes no cgroup, mount or setting of the host.
"""

import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

SMALL_DISK_MIB = 16
BOOT_TIMEOUT_SECONDS = 1800


def output(*command: str | Path, cwd: Path | None = None) -> str:
    """What a command prints. If it fails, the script ends with its message."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def fetch(package: str, pattern: str, file: Path) -> Path:
    """Keeps one file of a Debian package, without installing the package."""
    if not file.exists():
        with tempfile.TemporaryDirectory(dir=file.parent) as name:
            folder = Path(name)
            output("apt-get", "download", package, cwd=folder)
            output("dpkg-deb", "--extract", next(folder.glob("*.deb")), folder)
            next(path for path in folder.glob(pattern) if path.is_file()).rename(file)
    return file


def fetch_kernel(cache: Path) -> Path:
    """The cloud kernel has NVMe and ext4 built in, so the guest needs no modules."""
    depends = output("apt-cache", "depends", "linux-image-cloud-amd64")
    package = re.findall(r"linux-image-\d\S+", depends)[0]
    return fetch(package, "**/vmlinuz*", cache / package)


def make_initramfs(folder: Path, busybox: Path, weir: Path, script: str) -> Path:
    root = folder / "root"
    files = {"init": Path(__file__).with_name("init"), "bin/busybox": busybox, "weir": weir}
    files |= {path[1:]: Path(path) for path in re.findall(r"/\S+", output("ldd", weir))}
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    (root / "cases").write_text(script)
    output("sh", "-c", "find . | cpio --create --format newc >../initramfs", cwd=root)
    return folder / "initramfs"


def boot(cache: Path, folder: Path, weir: Path, data: Path, script: str, cores: int) -> Path:
    """Runs `script` after `init`, with a copy of `data` in /data. Returns the results' folder."""
    busybox = fetch("busybox-static", "**/bin/busybox", cache / "busybox")
    disks = [folder / name for name in ("data.img", "small.img", "results.tar")]
    folder.mkdir()
    mkfs = ("/sbin/mkfs.ext4", "-q", "-m", "0", "-O", "^has_journal")
    output(*mkfs, "-d", data, disks[0], "2G")
    output(*mkfs, "-b", "4096", disks[1], f"{SMALL_DISK_MIB}M")
    output("truncate", "--size", "1G", disks[2])

    command: list[str | Path] = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max"]
    command += ["-smp", str(cores), "-m", "2048", "-nodefaults", "-display", "none", "-no-reboot"]
    command += ["-serial", "stdio", "-kernel", fetch_kernel(cache)]
    command += ["-initrd", make_initramfs(folder, busybox, weir, script)]
    command += ["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"]
    command += ["-device", "nvme,serial=disks"]
    for number, disk in enumerate(disks, 1):
        command += ["-drive", f"id=disk{number},file={disk.name},format=raw,if=none,cache=unsafe"]
        command += ["-device", f"nvme-ns,drive=disk{number},nsid={number}"]
    subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, check=True, timeout=BOOT_TIMEOUT_SECONDS
    )

    with tarfile.open(disks[2]) as archive:
        archive.extractall(folder / "results")
    for disk in disks:
        disk.unlink()
    return folder / "results"
