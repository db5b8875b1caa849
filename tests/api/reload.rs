//! Edits to kernel files while jobs flow.

use kernelyard::{Runtime, Standing};
use tempfile::TempDir;

use crate::learning::{FAST, N, SLOW, explain, serve};
use crate::support::{on, saxpy_shader, signed, three_values, until};

/// Right, and between [`SLOW`] and [`FAST`].
fn middling() -> String {
    SLOW.replace("1024u", "128u")
}

struct WatchedFolder {
    rt: Runtime,
    folder: TempDir,
}

impl WatchedFolder {
    /// The reference is `plain`, and `tuned` takes its body from an included file.
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let toml = format!("{}{}", include_str!("../saxpy/kernels.toml"), Self::table("tuned"));
        let files = [
            ("saxpy.toml", toml),
            ("plain.wgsl", saxpy_shader(SLOW)),
            ("tuned.wgsl", saxpy_shader("{% include 'body.wgsl' %}")),
            ("body.wgsl", middling()),
        ];
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        Self {
            rt: on("gpu").budget(1.0).kernel_path(folder.path()).watch(true).build().unwrap(),
            folder,
        }
    }

    fn table(name: &str) -> String {
        format!(
            "[[kernel]]\nname = '{name}'\nsource = 'tuned.wgsl'\nworkgroups = ['ceil_div(n, 64)']\n"
        )
    }

    /// Saves as many editors do, by renaming a new file over the old.
    fn save(&self, name: &str, text: &str) {
        let new = self.folder.path().join(".swap");
        std::fs::write(&new, text).unwrap();
        std::fs::rename(new, self.folder.path().join(name)).unwrap();
    }

    fn version(&self, kernel: &str) -> Option<u32> {
        self.rt
            .kernels()
            .named(&format!("saxpy/{kernel}"))
            .list()
            .first()
            .map(|kernel| kernel.version())
    }

    /// Serves a job, which must be right, and gives the kernel and the version that serve now.
    fn serve(&self) -> (String, u32) {
        serve(&self.rt, &signed(N, 1));
        let chosen = explain(&self.rt).chosen;
        (chosen.kernel, chosen.version)
    }

    /// Returns once the watcher has seen every save so far, by waiting for a later one.
    fn settle(&self, mark: &str) {
        let operation = include_str!("../saxpy/kernels.toml")
            .replace("saxpy", mark)
            .replace("plain.wgsl", "mark.wgsl");
        self.save("mark.wgsl", include_str!("../saxpy/plain.wgsl"));
        self.save(&format!("{mark}.toml"), &operation);
        until("a new file is registered", || self.rt.operation(mark).is_ok());
    }
}

#[test]
fn an_edit_serves_once_it_is_proven_faster_and_a_broken_or_wrong_one_never() {
    let watched = WatchedFolder::new();
    until("the first version serves", || watched.serve() == ("tuned".into(), 1));

    watched.save("body.wgsl", "y[i] += ;");
    watched.settle("first");
    assert_eq!((watched.serve(), watched.version("tuned")), (("tuned".into(), 1), Some(1)));

    watched.save("body.wgsl", "y[i] += x[i];");
    until("the wrong edit is rejected", || {
        assert_eq!(watched.serve(), ("tuned".into(), 1));
        explain(&watched.rt)
            .candidates()
            .any(|c| c.version == 2 && matches!(c.standing, Standing::Rejected(_)))
    });

    std::fs::write(watched.folder.path().join("body.wgsl"), FAST).unwrap();
    until("the fast edit serves", || watched.serve() == ("tuned".into(), 3));
    assert_eq!(watched.version("plain"), Some(1));
}

#[test]
fn an_edited_reference_takes_over_and_voids_the_proofs_against_the_old_one() {
    let watched = WatchedFolder::new();
    until("`tuned` serves", || watched.serve().0 == "tuned");

    watched.save("plain.wgsl", &saxpy_shader(FAST).replace("size(64)", "size(4096)"));
    watched.settle("first");
    assert_eq!((watched.serve().0, watched.version("plain")), ("tuned".into(), Some(1)));

    watched.save("plain.wgsl", &saxpy_shader("y[i] -= p.a * x[i];"));
    until("the edit is taken", || watched.version("plain") == Some(2));
    assert_eq!(explain(&watched.rt).chosen.kernel, "plain");
    assert_eq!(three_values(&watched.rt).unwrap(), [8.0, 16.0, 24.0]);
}

#[test]
fn kernels_come_and_go_with_their_tables_and_others_keep_their_versions() {
    let watched = WatchedFolder::new();
    watched.save("more.toml", &format!("operation = 'saxpy'\n{}", WatchedFolder::table("extra")));
    until("a new file is registered", || watched.version("extra") == Some(1));

    watched.save(
        "saxpy.toml",
        &format!("# Every line moves.\n{}", include_str!("../saxpy/kernels.toml")),
    );
    until("a kernel goes with its table", || watched.version("tuned").is_none());
    assert_eq!((watched.version("plain"), watched.version("extra")), (Some(1), Some(1)));
}

#[test]
fn an_edit_can_fence_off_the_shape_that_a_kernel_serves_in_a_file_that_was_renamed() {
    let watched = WatchedFolder::new();
    until("`tuned` serves", || watched.serve().0 == "tuned");
    std::fs::remove_file(watched.folder.path().join("saxpy.toml")).unwrap();
    watched.save(
        "renamed.toml",
        &format!(
            "{}{}when = ['n < 9']",
            include_str!("../saxpy/kernels.toml"),
            WatchedFolder::table("tuned")
        ),
    );
    until("the edit is taken", || watched.version("tuned") == Some(2));
    watched.settle("first");
    assert_eq!(watched.serve().0, "plain");
}

#[test]
fn an_edited_reference_that_could_not_run_the_jobs_in_use_is_not_taken() {
    let (watched, toml) = (WatchedFolder::new(), include_str!("../saxpy/kernels.toml"));
    watched.serve();
    let launch = toml.replace("ceil_div(n, 64)", "100 - n");
    let edits = [
        ("saxpy.toml", format!("{toml}params = {{ GAIN = {{ type = 'int' }} }}")),
        ("saxpy.toml", format!("{toml}when = ['n < 100']")),
        ("saxpy.toml", format!("{toml}backends = ['native']")),
        ("saxpy.toml", format!("{toml}bind = {{ n = '100 - n' }}")),
        ("saxpy.toml", launch),
        ("plain.wgsl", saxpy_shader(SLOW).replace("x: array<f32>", "x: array<f32, 64>")),
    ];
    for (index, (name, text)) in edits.iter().enumerate() {
        watched.save("saxpy.toml", toml);
        watched.save(name, text);
        watched.settle(&format!("mark{index}"));
        assert_eq!(watched.version("plain"), Some(1), "{text}");
        watched.serve();
    }

    watched.save("plain.wgsl", &saxpy_shader(SLOW));
    watched.save("saxpy.toml", &format!("{toml}when = ['n > 100']"));
    until("an edit that keeps them is taken", || watched.version("plain") == Some(2));
    watched.serve();
}
