//! What errors say.

use memweir_tracker::GroupSettings;

use crate::{M, holding, manager, query};

#[test]
fn a_refusal_names_the_limit_the_request_the_holders_and_the_setting() {
    let task = holding(query(&manager(), "q1").limit(10 * M).spill(false), 1);
    let join = task.tracker("join");
    join.consume(6 * M);
    let _reserved = join.try_reserve(2 * M).unwrap();
    assert_eq!(
        join.try_reserve(3 * M).unwrap_err().to_string(),
        "task \"q1\" asked for 3.0 MiB, which does not fit in its own limit of 10.0 MiB (7.0 MiB \
         used, 2.0 MiB reserved); top holders: q1/join 8.0 MiB, q1 1.0 MiB; raise the task's \
         `limit`, or turn `spill` on"
    );
}

#[test]
fn a_shared_limit_lists_the_five_largest_holders_under_it() {
    let manager = manager();
    let settings = GroupSettings { limit: (30 * M).into(), ..Default::default() };
    let group = manager.create_group("etl", settings).unwrap();
    let outsider = holding(query(&manager, "outsider"), 60);
    let members: Vec<_> = (1..=7)
        .map(|mib| holding(query(&manager, &format!("m{mib}")).group(&group), mib))
        .collect();

    let text = members[0].try_reserve(5 * M).unwrap_err().to_string();
    assert!(text.contains("the limit of group \"etl\" of 30.0 MiB"), "{text}");
    let holders = [7, 6, 5, 4, 3].map(|mib| format!("task {} {mib}.0 MiB", members[mib - 1].id()));
    let holders = holders.join(", ");
    assert!(text.ends_with(&format!("holders: {holders}; raise the group's `limit`")), "{text}");
    let text = outsider.try_reserve(50 * M).unwrap_err().to_string();
    assert!(text.contains("holders: outsider 60.0") && text.ends_with("raise `budget`"), "{text}");
}

#[test]
fn the_first_cancellation_is_what_every_safe_point_returns() {
    let task = holding(query(&manager(), "q"), 0);
    task.cancel("first");
    task.cancel("second");
    let errors = [
        task.checkpoint().unwrap_err(),
        task.try_reserve(0).unwrap_err(),
        task.tracker("t").reserve_blocking(1).unwrap_err(),
        task.in_scope(|| memweir_tracker::admit(1)).unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.to_string()), ["task \"q\" was cancelled: first"; 4]);
}

#[test]
fn labels_cannot_forge_lines_or_steer_a_terminal() {
    let manager = manager();
    let task = holding(query(&manager, "a\nb\x1b[2J\u{202e}").limit(M), 1);
    for text in [task.try_reserve(M).unwrap_err().to_string(), manager.snapshot().to_string()] {
        assert!(text.contains(r"a\nb\u{1b}[2J\u{202e}") && !text.contains('\x1b'), "{text}");
    }
}
