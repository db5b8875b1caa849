//! `tune`, `profile`, `replay` and pins.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::shell::Shell;

#[test]
fn a_tuning_run_that_is_killed_goes_on_from_where_it_was() {
    let shell = Shell::new();
    let line = "tune matmul m=96 n=80 k=64 --device gpu --profile p.json";
    let tried = || {
        shell.json("profile show --profile p.json --device cpu")["entries"][0]["candidates"]
            .as_array()
            .map_or(0, |all| all.len() as u64)
    };
    let mut child =
        shell.command(line).stderr(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
    while tried() < 3 {
        assert!(child.try_wait().unwrap().is_none() || tried() >= 3, "it ended with nothing saved");
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let before = tried();
    let resumed = shell.json(&format!("{line} --for 1ms"));
    assert!(resumed["shapes"][0]["candidates"].as_u64().unwrap() >= before && tried() >= before);
}

#[test]
fn a_profile_of_format_1_is_shown_merged_and_pruned() {
    let shell = Shell::new();
    shell.write("old.json", include_str!("../profile-format-1.json"));
    let shown = shell.json("profile show old.json --device cpu");
    assert_eq!(
        (&shown["entries"][0]["problem"], &shown["entries"][0]["choice"]),
        (&json!("scale n=4096"), &json!("wide BLOCK=128"))
    );
    assert_eq!(shown["quarantines"][0]["candidate"], "scale/wide BLOCK=256");

    shell.json("tune add n=1000 --device cpu --profile p.json");
    assert_eq!(shell.json("profile merge old.json --profile p.json --device cpu")["entries"], 2);
    let parse = |name: &str| {
        serde_json::from_slice::<Value>(&std::fs::read(shell.0.path().join(name)).unwrap()).unwrap()
    };
    let (device, whole) =
        parse("old.json")["devices"].as_object().unwrap().clone().into_iter().next().unwrap();
    assert_eq!(parse("p.json")["devices"][device], whole);

    assert_eq!(
        shell.json("profile prune --other-devices --profile p.json --device cpu"),
        json!({ "dropped": 1, "entries": 1 })
    );
    assert_eq!(
        shell.json("profile show p.json --device cpu")["quarantines"].as_array().unwrap().len(),
        1
    );
    shell.fails("profile merge missing.json --profile p.json --device cpu", 1, "missing.json");
}

#[test]
fn replay_finds_the_best_row_however_the_table_was_saved() {
    let shell = Shell::new();
    let rows = (0..400).filter(|row| row % 7 != 3).map(|row: i32| {
        let time = 1.5 + f64::from((row / 20 - 13).abs() + (row % 20 - 6).abs()) / 4.0;
        format!(
            "{},{},{},0.01\n",
            row / 20,
            row % 20,
            if row % 11 == 0 { String::new() } else { time.to_string() }
        )
    });
    let clean = format!("x,y,time_ms,stddev_ms\n{}", String::from_iter(rows));
    shell.write("clean.csv", &clean);
    shell.write(
        "sheet.csv",
        format!(
            "\u{feff}Times;;;\r\n\r\n{}",
            clean
                .replace(',', ";")
                .replace('.', ",")
                .replace('\n', "\r\n")
                .replace("time_ms", "Time (ms)")
        ),
    );
    // Blind choices would find the best of these 343 rows with one seed in three.
    let searches = [1, 2, 3, 4, 5]
        .map(|seed| shell.json(&format!("replay search clean.csv --trials 120 --seed {seed}")));
    for search in &searches {
        assert_eq!(
            (search["rows"].as_array().unwrap().len(), &search["share_of_optimum"]),
            (120, &json!(1.0))
        );
    }
    let [search, ..] = searches;
    assert_eq!(shell.json("replay search sheet.csv --trials 120 --seed 1")["rows"], search["rows"]);
    let live = shell.json("replay live clean.csv --jobs 3000 --seed 1");
    assert_eq!(
        (live["served"].as_array().unwrap().len(), &live["served"][2999]),
        (3000, &search["best"])
    );

    // The second kernel wins above 300, and does not apply to every tenth shape.
    let rows = (1..600).map(|n| {
        format!("{n},{n},{}\n", if n % 10 == 0 { String::new() } else { (200 + n / 3).to_string() })
    });
    shell.write("shapes.csv", format!("n,first_ms,second_ms\n{}", String::from_iter(rows)));
    assert!(shell.json("replay shapes shapes.csv")["slowdown"].as_f64().unwrap() < 1.03);
    for two_ways in ["x;time_ms\n1;3\n2;2,315", "x;time_ms\n1;3,5\n2;2.315"] {
        shell.write("bad.csv", two_ways);
        shell.fails("replay search bad.csv", 1, "315, which can be read two ways");
    }
    shell.write("both.csv", "x;time_ms\n1;1.000,125\n2;2,315\n3;3");
    assert_eq!(shell.json("replay search both.csv")["best"], 1);
    shell.write("odd.csv", "x,time_ms\n1,2\n#REF!,1\nMin,2");
    let notes =
        String::from_utf8(shell.command("replay search odd.csv").output().unwrap().stderr).unwrap();
    assert!(
        notes.contains("line 3 starts with `#REF!`") && notes.contains("line 4: `x` has numbers"),
        "{notes}"
    );
    shell.write("bad.csv", "x,time_ms\n1,2\n2,soon\n");
    shell.fails("replay search bad.csv", 1, "line 3: `time_ms` is `soon`");
}

#[test]
fn replay_starts_from_another_table_as_far_as_it_fits() {
    let shell = Shell::new();
    let table = |header: &str, line: fn(i32, &str, f64) -> String| {
        let rows = (0..30).flat_map(|x| {
            [("rows", 2.0), ("tiles", 0.0), ("columns", 1.0)]
                .map(|(order, extra)| line(x, order, 1.5 + extra + f64::from((x - 21).abs())))
        });
        let mut rows = Vec::from_iter(rows);
        if header.contains(';') {
            rows.reverse();
        }
        format!("{header}\n{}\n", rows.join("\n"))
    };
    shell.write(
        "main.csv",
        table("tile_x,order,time_ms", |x, order, ms| format!("{x},{order},{ms}")),
    );
    // Its columns, rows and words are in another order, and it has one more column.
    let sheet = table("Time (ms);Order;unroll;Tile X", |x, order, ms| {
        format!("{};{};4;{x},0", ms.to_string().replace('.', ","), order.to_uppercase())
    });
    shell.write("sheet.csv", format!("\u{feff}{sheet}"));
    shell.write("part.csv", "tile_x,time_ms\n100,1\n200,2\n3,3");
    shell.write("other.csv", "block,time_ms\n1,1");
    shell.write("twice.csv", "tile_x,time_ms\n1,1\n1,2");

    let search = "replay search main.csv --trials 2 --history sheet.csv --history part.csv";
    assert_eq!(shell.json(search)["share_of_optimum"], 1.0);
    let live = shell.json("replay live main.csv --jobs 200 --history sheet.csv");
    let mut tried = live["trials"].as_array().unwrap().iter().map(|trial| &trial[1]);
    assert_eq!(tried.find(|&row| *row != live["served"][0]), Some(&json!(21 * 3 + 1)));
    let notes = String::from_utf8(shell.command(search).output().unwrap().stderr).unwrap();
    for note in ["has no `unroll`", "part.csv: it has no `order`", "part.csv: 2 of its 3 rows"] {
        assert!(notes.contains(note), "{notes}");
    }
    shell.fails(
        "replay search main.csv --history other.csv",
        1,
        "other.csv: it has the parameters `block`",
    );
    shell.fails("replay search main.csv --history twice.csv", 1, "twice.csv: rows 0 and 1");
    shell.fails("replay search main.csv --history missing.csv", 1, "missing.csv");
}

#[test]
fn explain_proves_a_pinned_kernel_and_refuses_a_misspelt_pin() {
    let (shell, explain) = (Shell::new(), "explain softmax rows=64 cols=1000 --device cpu --pin");
    assert_eq!(shell.json(&format!("{explain} softmax/scalar"))["chosen"]["kernel"], "scalar");
    shell.fails(&format!("{explain} softmx/simd"), 2, "softmx");
}

#[cfg(unix)]
#[test]
fn a_link_to_a_profile_that_is_yet_to_be_made_stays_a_link() {
    let shell = Shell::new();
    std::os::unix::fs::symlink("target.json", shell.0.path().join("link.json")).unwrap();
    shell.json("tune add n=1000 --device cpu --profile link.json");
    assert!(shell.0.path().join("link.json").is_symlink());
    assert!(shell.run("profile show target.json").stdout.contains("add n=1000"));
}

#[test]
fn replay_tells_words_from_numbers_and_names_rows_that_repeat() {
    let shell = Shell::new();
    shell.write("mixed.csv", "B,time_ms\n0,5\n1,3\nauto,4\nnone,1\n");
    assert_eq!(shell.json("replay search mixed.csv")["best"], 3);
    shell.write("twice.csv", "B,time_ms\n1,5\n2,3\n1,4\n");
    shell.fails("replay search twice.csv", 1, "rows 0 and 2 have the same parameters");
}
