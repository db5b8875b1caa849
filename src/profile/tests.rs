//! A database against a profile in memory, and a runtime against a database that misbehaves.

use std::path::Path;

use fastrand::Rng;
use kernelyard_core::profile::{LoadedProfile, ProfileReader, Proof, Saved, ShapeEntry};
use serde_json::json;

use super::database::Database;
use super::file::{self, Profile};
use super::lock::{LOCK_TIMEOUT, beside};
use super::{NewsScope, OpenProfile, ProfileData};
use crate::config::Config;
use crate::kernel::{DeviceInfo, DeviceKind, Fingerprint, Problem, Value};
use crate::route::QuarantineRecord;
use crate::{Mode, Runtime};

/// A few changes among few keys, so that two of them overlap.
fn random_profile(random: &mut Rng) -> Profile {
    let mut data = ProfileData::default();
    for _ in 0..random.usize(1..6) {
        let device = data.devices.entry(format!("device {}", random.u8(..2))).or_default();
        let identity = |random: &mut Rng| Fingerprint(u64::MAX - random.u64(..5));
        device.balance = random.bool().then(|| f64::from(random.i8(..)));
        if random.u8(..4) == 0 {
            device.deaths.insert(identity(random), random.u32(1..4));
            let (why, against) = (random.u8(..).to_string(), identity(random));
            let evidence =
                QuarantineRecord { operation: "op".into(), candidate: "k".into(), why, against };
            device.quarantines.insert(identity(random), evidence);
        }
        let family = device.family_mut(&format!("op T={}", random.u8(..2)), "op");
        let n = random.i64(0..4);
        let reach = random.bool().then(|| [f64::from(random.u8(..)), 1.0]);
        family.proofs.insert(identity(random), Proof { reach, shapes: [vec![n]].into() });
        let first = random.u64(..4);
        let candidates = (first..first + random.u64(1..4)).map(|at| Saved {
            kernel: "k".into(),
            parameters: [("AT".into(), Value::Int(at as i64))].into(),
            identity: Fingerprint(at),
            serving: at == first,
            trusted: random.bool(),
            nanoseconds: (0..random.usize(..10)).map(|_| random.u64(1..1000)).collect(),
            failure: None,
        });
        let shape = ShapeEntry {
            extents: vec![n],
            candidates: candidates.collect(),
            updated: random.u64(..9),
            ..ShapeEntry::default()
        };
        family.shapes.insert(format!("op n={n}"), shape);
    }
    Profile(data)
}

#[test]
fn a_database_merges_and_prunes_as_a_profile_in_memory_does_and_its_changes_add_up_to_it() {
    let folder = tempfile::tempdir().unwrap();
    for seed in 0..4 {
        let (path, mut random) = (folder.path().join(format!("{seed}.db")), Rng::with_seed(seed));
        let (mut expected, mut heard, mut revision) = (Profile::default(), Profile::default(), 0);
        for _ in 0..12 {
            let changes = random_profile(&mut random);
            expected.merge(changes.clone());
            assert_eq!(changes.save(&path).unwrap(), expected.entries().len());
            assert_eq!(json!(Profile::open(&path).unwrap()), json!(expected));

            let news;
            (news, revision) = Profile::default().exchange(&path, revision).unwrap();
            let news = news.unwrap_or_default();
            assert!(news.entries().len() <= changes.entries().len());
            heard.merge(news);
        }
        let tried = |it: &Profile| {
            let shapes =
                it.entries().into_iter().map(|it| (it.device, it.problem, it.candidates.len()));
            json!((Vec::from_iter(shapes), it.quarantines()))
        };
        assert_eq!(tried(&heard), tried(&expected));

        let prune = |profile: &mut Profile| {
            profile.retain(|entry| entry.updated % 2 == 0 && entry.problem != "op n=1");
            profile.lift_quarantines();
        };
        Profile::update(&path, prune).unwrap();
        prune(&mut expected);
        assert_eq!(json!(Profile::open(&path).unwrap()), json!(expected));
    }
}

/// One family, in which shape `n` was saved at time `n`.
fn with_shapes(device: &str, sizes: std::ops::Range<i64>) -> Profile {
    let mut data = ProfileData::default();
    let family = data.devices.entry(device.into()).or_default().family_mut("op", "op");
    for n in sizes {
        let saved = |at| Saved {
            kernel: "k".into(),
            parameters: [("NAME".into(), "long ".repeat(200).as_str().into())].into(),
            identity: Fingerprint(at),
            serving: at == 0,
            trusted: true,
            nanoseconds: vec![1000],
            failure: None,
        };
        let candidates = (0..1 + 4 * (n as u64 % 2)).map(saved).collect();
        let shape =
            ShapeEntry { extents: vec![n], updated: n as u64, candidates, ..Default::default() };
        family.shapes.insert(format!("op n={n}"), shape);
    }
    Profile(data)
}

#[test]
fn a_large_family_is_read_in_part_and_only_changed_findings_are_news() {
    let folder = tempfile::tempdir().unwrap();
    let (mut config, path) = (Config::default(), folder.path().join("p.db"));
    config.profile.path = Some(path.clone());
    let info = DeviceInfo::new("gpu0", DeviceKind::DiscreteGpu);
    let key = kernelyard_core::profile::key(&info);
    let all = with_shapes(&key, 0..600);
    all.save(&path).unwrap();
    let (store, _) = OpenProfile::new(&config).take_store(&[info]).unwrap();

    let sample = Vec::from_iter(store.family(&key, "op").shapes.values().map(|it| it.extents[0]));
    assert!((200..400).contains(&sample.len()), "{}", sample.len());
    assert!((0..6).all(|hundred| sample.iter().any(|n| n / 100 == hundred)));
    assert!(
        (0..=600).all(|n| store.shape(&key, "op", &format!("op n={n}")).is_some() == (n < 600))
    );
    let similar = |reader: &dyn ProfileReader| {
        let mut found =
            Vec::from_iter(reader.similar_shapes("op", 6.0).iter().map(|it| it.extents[0]));
        found.sort_unstable();
        found
    };
    assert_eq!(similar(&*store), similar(&LoadedProfile::new(all.0)));

    store.save(&with_shapes(&key, 700..701).0).unwrap();
    let mut others = with_shapes(&key, 598..601);
    let family = others.0.devices.get_mut(&key).unwrap().family_mut("op", "op");
    family.shapes.get_mut("op n=598").unwrap().candidates[0].nanoseconds = vec![900];
    family.shapes.get_mut("op n=599").unwrap().candidates[1].serving = true;
    others.save(&path).unwrap();
    let news = || {
        Vec::from_iter(
            Profile(store.news(NewsScope::All).unwrap()).entries().into_iter().map(|it| it.problem),
        )
    };
    assert_eq!(news(), ["op n=599", "op n=600"]);
    assert!(news().is_empty() && store.shape(&key, "op", "op n=600").is_some());
}

#[test]
fn a_full_device_loses_its_oldest_shapes_and_few_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("p.db");
    with_shapes("full", 0..20).save(&path).unwrap();
    with_shapes("other", 0..20).save(&path).unwrap();
    file::locked(&path, |lock| Database::write(lock, |it| it.trim("full", 10, 3))).unwrap();
    let entries = Profile::open(&path).unwrap().entries();
    let oldest =
        |device| entries.iter().filter(|it| it.device == device).map(|it| it.updated).min();
    assert_eq!((entries.len(), oldest("full"), oldest("other")), (37, Some(3), Some(0)));
}

fn start(path: &Path, mode: Mode) -> (Runtime, Problem) {
    let rt = Runtime::builder().devices(["cpu"]).profile(path).mode(mode).build().unwrap();
    let problem = Problem::new(&rt.operation("relu").unwrap(), [("n", 5)]).unwrap();
    (rt, problem)
}

fn serve(rt: &Runtime) {
    let x = rt.tensor([5], &[1f32; 5]).unwrap();
    rt.job("relu").arg("x", &x).arg("out", &x).submit().unwrap().wait().unwrap();
}

#[test]
fn jobs_are_served_while_the_database_is_locked_and_its_choices_arrive_once_it_is_free() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("p.db");
    let (rt, problem) = start(&path, Mode::Learn);
    rt.tune(&problem, |selection| selection.chosen.samples < 4).unwrap();
    drop(rt);

    let early = start(&path, Mode::Frozen);
    let stopped_writer = rusqlite::Connection::open(&path).unwrap();
    stopped_writer.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let runtimes = [early, start(&path, Mode::Frozen)];
    for (rt, problem) in &runtimes {
        serve(rt);
        assert!(rt.explain(problem).unwrap().chosen.samples <= 1);
        assert!(rt.refresh_profile().unwrap_err().to_string().contains("locked"));
    }
    drop(stopped_writer);
    for (rt, problem) in &runtimes {
        // One that started without the profile first takes in only its quarantines.
        (0..2).for_each(|_| rt.refresh_profile().unwrap());
        assert!(rt.explain(problem).unwrap().chosen.samples >= 4);
    }
}

#[test]
fn a_database_that_is_deleted_is_made_again_and_one_with_a_damaged_entry_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cache/p.db");
    let (rt, problem) = start(&path, Mode::Learn);
    for _ in 0..2 {
        let _ = std::fs::remove_dir_all(path.parent().unwrap());
        rt.tune(&problem, |selection| selection.chosen.samples < 4).unwrap();
        rt.save_profile().unwrap();
        assert_eq!(Database::open(&path, LOCK_TIMEOUT).unwrap().count_shapes().unwrap(), 1);
    }
    drop(rt);

    let connection = rusqlite::Connection::open(&path).unwrap();
    connection.execute_batch("UPDATE entries SET entry = '{'").unwrap();
    let (before, (rt, _)) = (std::fs::read(&path).unwrap(), start(&path, Mode::Learn));
    serve(&rt);
    assert!(rt.save_profile().unwrap_err().to_string().contains("cannot read the profile"));
    drop(rt);
    assert!(std::fs::read(&path).unwrap() == before);
}

/// To a client of NFS, a profile that another machine has just made may seem to be missing.
#[test]
fn a_new_profile_never_replaces_one_that_seemed_to_be_missing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("p.db");
    let outcome = file::locked(&path, |lock| {
        Database::write(lock, |_| Ok(std::fs::write(&path, "another machine's")?))
    });
    assert!(outcome.is_err());
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "another machine's");
    let mut names = Vec::from_iter(folder.path().read_dir().unwrap().map(|it| it.unwrap().path()));
    names.sort();
    assert_eq!(names, [path.clone(), beside(&path, ".lock")]);
}

/// A client of NFS that once saw it empty would not undo a write that was killed later.
#[test]
fn a_journal_is_never_empty() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("p.db");
    with_shapes("device", 0..1).save(&path).unwrap();
    let size = || Ok(beside(&path, "-journal").metadata()?.len());
    assert!(file::locked(&path, |lock| Database::write(lock, |_| size())).unwrap() > 0);
    assert!(size().unwrap() > 0);
}
