//! The lists of columns in a command line.
//!
//! A name may hold any character, so a list is read against the input's columns: a comma ends an
//! item only where that gives columns that exist. Double quotes, as in SQL, settle what is ambiguous.

use memweir::error::Printable;
use memweir_operators::arrow::datatypes::Schema;
use memweir_operators::{Aggregate, SortKey, WindowFunction};

use crate::args::usage_error;

type List<T> = Result<Vec<T>, clap::Error>;

/// An item, and whether the input has the columns that it names.
type Item<T> = Result<(T, bool), &'static str>;

pub fn names(flag: &str, lists: &[String], schema: &Schema) -> List<String> {
    parse(flag, lists, &|text| column(text, schema))
}

pub fn sort_keys(flag: &str, lists: &[String], schema: &Schema) -> List<SortKey> {
    parse(flag, lists, &|text| sort_key(text, schema))
}

pub fn aggregates(flag: &str, lists: &[String], schema: &Schema) -> List<Aggregate> {
    parse(flag, lists, &|text| aggregate(text, schema))
}

pub fn window_functions(flag: &str, lists: &[String], schema: &Schema) -> List<WindowFunction> {
    parse(flag, lists, &|text| window_function(text, schema))
}

pub fn pairs(flag: &str, lists: &[String], schemas: [&Schema; 2]) -> List<(String, String)> {
    parse(flag, lists, &|text| pair(text, schemas))
}

/// An unknown column is not an error here. The plan reports it, and lists the columns that exist.
fn parse<T>(flag: &str, lists: &[String], item: &dyn Fn(&str) -> Item<T>) -> List<T> {
    let is_known = |text: &str| matches!(item(text), Ok((_, true)));
    let texts = lists.iter().flat_map(|list| {
        split(list, &is_known).unwrap_or_else(|| split_leniently(list, &is_known))
    });
    let parsed = texts.map(|text| {
        item(text).map(|(item, _)| item).map_err(|problem| {
            usage_error(format_args!("invalid value '{}' for '{flag}': {problem}", Printable(text)))
        })
    });
    parsed.collect()
}

/// Each possible first item, shortest first, with the text after its comma.
fn cuts(list: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    let at_commas = list.match_indices(',').map(|(at, _)| (&list[..at], Some(&list[at + 1..])));
    at_commas.chain([(list, None)])
}

/// Splits `list` into items that all name existing columns, if that is possible.
fn split<'a>(list: &'a str, is_known: &dyn Fn(&str) -> bool) -> Option<Vec<&'a str>> {
    cuts(list).filter(|(first, _)| is_known(first)).find_map(|(first, rest)| {
        let mut items = rest.map_or(Some(Vec::new()), |rest| split(rest, is_known))?;
        items.insert(0, first);
        Some(items)
    })
}

/// The items as they were most likely meant, so that the error names the one that is wrong.
fn split_leniently<'a>(list: &'a str, is_known: &dyn Fn(&str) -> bool) -> Vec<&'a str> {
    let (mut items, mut rest) = (Vec::new(), Some(list));
    while let Some(list) = rest {
        let known = cuts(list).filter(|(first, _)| is_known(first)).last();
        let closed = || cuts(list).find(|(first, _)| first.matches('"').count() % 2 == 0);
        let (first, after) = known.or_else(closed).unwrap_or((list, None));
        items.push(first);
        rest = after;
    }
    items
}

fn column(text: &str, schema: &Schema) -> Item<String> {
    let exists = |name: &str| schema.column_with_name(name).is_some();
    let name = match text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) if !exists(text) => quoted.replace("\"\"", "\""),
        _ if text.is_empty() && !exists(text) => return Err("a column's name is missing"),
        _ => text.to_owned(),
    };
    let is_known = exists(&name);
    Ok((name, is_known))
}

/// Options are taken from the end, so a column's name may have colons of its own.
fn sort_key(mut text: &str, schema: &Schema) -> Item<SortKey> {
    let (mut descending, mut nulls_first) = (false, false);
    while let Some((rest, option)) = text.rsplit_once(':') {
        match option.to_ascii_lowercase().as_str() {
            "desc" => descending = true,
            "nulls-first" => nulls_first = true,
            "asc" | "nulls-last" => {}
            _ => break,
        }
        text = rest;
    }
    column(text, schema)
        .map(|(column, is_known)| (SortKey { column, descending, nulls_first }, is_known))
}

fn aggregate(text: &str, schema: &Schema) -> Item<Aggregate> {
    let (make, name): (fn(String) -> Aggregate, _) = match text.split_once(':') {
        None if text == "count" => return Ok((Aggregate::CountRows, true)),
        Some(("count", name)) => (Aggregate::Count, name),
        Some(("count-distinct", name)) => (Aggregate::CountDistinct, name),
        Some(("sum", name)) => (Aggregate::Sum, name),
        Some(("min", name)) => (Aggregate::Min, name),
        Some(("max", name)) => (Aggregate::Max, name),
        Some(("avg", name)) => (Aggregate::Avg, name),
        _ => {
            return Err(
                "the functions are count, count:COL, sum:COL, min:COL, max:COL, avg:COL and count-distinct:COL",
            );
        }
    };
    column(name, schema).map(|(name, is_known)| (make(name), is_known))
}

fn window_function(text: &str, schema: &Schema) -> Item<WindowFunction> {
    match text {
        "row-number" => Ok((WindowFunction::RowNumber, true)),
        "rank" => Ok((WindowFunction::Rank, true)),
        _ => {
            let name = text
                .strip_prefix("sum:")
                .ok_or("the functions are row-number, rank and sum:COL")?;
            column(name, schema).map(|(name, is_known)| (WindowFunction::Sum(name), is_known))
        }
    }
}

/// Any `=` may be the one between the names. Without one, both sides have the same name.
fn pair(text: &str, schemas: [&Schema; 2]) -> Item<(String, String)> {
    let read = |(left, right)| {
        let (left, right) = (column(left, schemas[0])?, column(right, schemas[1])?);
        Ok(((left.0, right.0), left.1 && right.1))
    };
    let halves = text.match_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let known = halves.chain([(text, text)]).map(read).find(|pair| matches!(pair, Ok((_, true))));
    known.unwrap_or_else(|| read(text.split_once('=').unwrap_or((text, text))))
}
