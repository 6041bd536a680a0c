//! A `tracing` subscriber for tests that look only at events.

use std::collections::BTreeMap;
use std::fmt::Debug;

use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

/// An event's values as text, by name.
pub type Fields = BTreeMap<&'static str, String>;

/// Calls its function with each event's target and fields.
pub struct OnEvent<F>(pub F);

impl<F: Fn(&str, Fields) + 'static> Subscriber for OnEvent<F> {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = Fields::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
        self.0(event.metadata().target(), fields);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
