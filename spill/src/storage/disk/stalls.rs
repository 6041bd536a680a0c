//! Whether the kernel is making writes to one disk's page cache wait.
//!
//! Its threshold for dirty pages depends on settings and on neighbours that a container cannot see.
//! So the writes are timed, and the cache is bypassed for a while when they have stalled.

use std::time::{Duration, Instant};

/// A write has stalled if it took this long on top of its copy. A throttled writer sleeps for about
/// 10 to 200 ms at a time, and a page fault takes far less, even in a virtual machine.
const MIN_STALL: Duration = Duration::from_millis(8);
/// A copy is never slower than this.
const COPY_NANOS_PER_BYTE: u64 = 20;
const WINDOW: Duration = Duration::from_secs(1);
/// The stalls that a window may have. A thread that is preempted now and then stays below it.
const TOLERATED: Duration = Duration::from_millis(100);
/// The cache is bypassed for this many times as long as writes stalled.
const BYPASS_FACTOR: u32 = 10;
const MAX_BYPASS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Stalls {
    /// When the current window began, and the stalls in it.
    window: Option<(Instant, Duration)>,
    bypass_until: Option<Instant>,
}

impl Stalls {
    /// Notes a write of `bytes` that took `time`, and ended `now`.
    pub fn note_write(&mut self, bytes: u64, time: Duration, now: Instant) {
        if time < MIN_STALL + Duration::from_nanos(bytes * COPY_NANOS_PER_BYTE) {
            return;
        }
        self.window.take_if(|(start, _)| now > *start + WINDOW);
        let (_, stalled) = self.window.get_or_insert((now, Duration::ZERO));
        *stalled += time;
        if *stalled > TOLERATED {
            self.bypass_until = Some(now + MAX_BYPASS.min(*stalled * BYPASS_FACTOR));
        }
    }

    pub(super) fn bypasses_cache(&self, now: Instant) -> bool {
        self.bypass_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    #[test]
    fn only_stalls_that_add_up_bypass_the_cache_and_only_for_a_while() {
        let (mut stalls, mut now) = (Stalls::default(), Instant::now());
        (0..1000).for_each(|_| stalls.note_write(64 << 10, MILLI * 5, now));
        for _ in 0..10 {
            now += WINDOW * 2;
            stalls.note_write(64 << 10, MILLI * 60, now);
            assert!(!stalls.bypasses_cache(now));
        }
        stalls.note_write(64 << 10, MILLI * 60, now);
        assert!(stalls.bypasses_cache(now + WINDOW) && !stalls.bypasses_cache(now + WINDOW * 2));
    }
}
