//! Opening an account, and the pin that keeps its id from being reused.

use std::ops::Deref;

use super::stack::untracked;
use super::{Account, table};

/// The first pin of an account. Dropping it retires the account.
#[derive(Debug)]
pub(crate) struct AccountPin(&'static Account);

impl AccountPin {
    /// Opens the account of a root, a group or a task.
    pub(crate) fn open(parent: Option<&AccountPin>) -> Self {
        Self::open_under(parent, false)
    }

    pub(crate) fn open_tracker(parent: &AccountPin) -> Self {
        Self::open_under(Some(parent), true)
    }

    fn open_under(parent: Option<&AccountPin>, is_tracker: bool) -> Self {
        let parent = parent.map(|parent| parent.0);
        let account = untracked(table::take);
        account.reopen(parent, is_tracker);
        account.pin();
        if let Some(parent) = parent {
            parent.pin();
        }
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
        self.0.unpin();
        untracked(|| table::retire(self.0));
    }
}
