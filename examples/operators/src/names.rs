//! Keeps the names of a result's columns apart.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::FieldRef;

/// Each name that repeats an earlier one gets the first of `_1`, `_2` and so on that is free.
pub(crate) fn with_unique_names(mut fields: Vec<FieldRef>) -> Vec<FieldRef> {
    let mut taken: HashSet<String> = fields.iter().map(|field| field.name().clone()).collect();
    let mut seen = HashSet::new();
    for field in &mut fields {
        if !seen.insert(field.name().clone()) {
            let mut names = (1..).map(|number| format!("{}_{number}", field.name()));
            let name = names.find(|name| taken.insert(name.clone())).unwrap_or_default();
            Arc::make_mut(field).set_name(name);
        }
    }
    fields
}
