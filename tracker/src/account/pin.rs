//! Opening an account, and the pins that keep it from being retired.

use std::ops::Deref;

use super::stack::untracked;
use super::{Account, table};

/// The first pin of an account. Dropping it retires the account.
#[derive(Debug)]
pub(crate) struct AccountPin(&'static Account);

impl AccountPin {
    /// Opens the account of a root, a group or a task. Blocks that outlive it pass to `heir`.
    pub(crate) fn open(parent: Option<&AccountPin>, heir: Option<&AccountPin>) -> Self {
        Self::open_under(parent, heir, false)
    }

    pub(crate) fn open_tracker(parent: &AccountPin) -> Self {
        Self::open_under(Some(parent), Some(parent), true)
    }

    fn open_under(parent: Option<&Self>, heir: Option<&Self>, is_tracker: bool) -> Self {
        let [parent, heir] = [parent, heir].map(|pin| pin.map(|pin| pin.0));
        let account = untracked(|| table::take(|account| account.reopen(parent, heir, is_tracker)));
        [Some(account), parent, heir].into_iter().flatten().for_each(Account::pin);
        Self(account)
    }
}

impl Deref for AccountPin {
    type Target = &'static Account;

    #[inline]
    fn deref(&self) -> &&'static Account {
        &self.0
    }
}

impl Drop for AccountPin {
    fn drop(&mut self) {
        // Leaving the scope flushes this thread, which must happen while the account is pinned.
        untracked(|| {
            self.0.unpin();
            table::retire(self.0);
        });
    }
}
