//! What a search gains from earlier ones, and a new shape from other shapes.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use indexmap::IndexSet;

use super::{every_seed, most_seeds, noise, problem, seeds};
use crate::kernel::{ComputeKernel, DeviceKind, Fingerprint, Point, Problem, Value};
use crate::message::Standing;
use crate::profile::{LoadedProfile, ProfileData, Saved, ShapeEntry};
use crate::selector::archive::{Query, Ranking, SearchArchive};
use crate::selector::measuring::CandidateRecord;
use crate::selector::scripted::{ScriptedRuntime, device};
use crate::selector::searching::{Domain, Search};
use crate::selector::shipped::{self, ShippedSearch};
use crate::settings;

/// Four parameters of six values each.
const VARIANTS: u64 = 1296;

fn runtime(seed: u64, profile: ProfileData) -> ScriptedRuntime {
    let values = "[0, 1, 2, 3, 4, 5]";
    let toml = format!(
        "[operation]\nname = 'op'\nargs = [{{ name = 'out', access = 'write', type = 'f32', shape = ['n'] }}]
        [[kernel]]\nname = 'k'\nfunction = 'none'\nany_shape = true\nreference = true
        tune = {{ A = {values}, B = {values}, C = {values}, D = {values} }}"
    );
    let settings = settings::Selector { seed, ..Default::default() };
    ScriptedRuntime::new(&toml, settings, None, profile).unwrap()
}

/// A kernel's times on some device. Each value of each parameter has a factor of its own.
struct Times([[f64; 6]; 4]);

impl Times {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self([(); 4].map(|()| {
            let mut factors = [1.0, 1.05, 1.4, 1.6, 1.8, 2.0];
            random.shuffle(&mut factors);
            factors
        }))
    }

    /// The best variant's is 1.
    fn of(&self, point: Point) -> f64 {
        (0..4).map(|axis| self.0[axis][point.0 as usize / 6usize.pow(axis as u32) % 6]).product()
    }

    fn run(&self, kernel: &ComputeKernel) -> Option<Duration> {
        Some(Duration::from_secs_f64(1e-3 * self.of(kernel.point)))
    }

    /// Some variants at random, the fastest first.
    fn ranking(&self, random: &mut Rng) -> Ranking {
        let points = IndexSet::<_>::from_iter((0..80).map(|_| Point(random.u64(..VARIANTS))));
        let mut ranking = Vec::from_iter(points);
        ranking.sort_by(|&a, &b| self.of(a).total_cmp(&self.of(b)));
        ranking
    }
}

/// The best time after some trials, and whether the history was still in use for the last.
fn search(times: &Times, history: &[Ranking], trials: usize, seed: u64) -> (f64, bool) {
    let (rt, info) = (runtime(seed, ProfileData::default()), device(DeviceKind::Cpu));
    let (template, problem) = (rt.implementations.kernels[0].template(), problem(&rt, 4096));
    let domain = Domain {
        listed: None,
        admit: &|point| template.at(point, &problem, &info).ok(),
        history: &|| history.to_vec(),
        is_budgeted: false,
    };
    let (mut search, mut records) = (Search::new(template.clone()), Vec::new());
    let mut random = Rng::with_seed(seed);
    for _ in 0..trials {
        let variant = search.propose(&records, &domain, &mut random).unwrap();
        let mut record = CandidateRecord::new(variant, Standing::Unproven);
        record.add_sample(times.of(record.kernel.point));
        records.push(record);
    }
    let best = records.iter().map(CandidateRecord::ranking_time).fold(f64::MAX, f64::min);
    (best, search.has_prior())
}

fn mean(count: u64, figure: impl Fn(u64) -> f64) -> f64 {
    seeds(count).map(figure).sum::<f64>() / count as f64
}

#[test]
fn a_whole_search_is_worth_more_than_its_winner_even_beside_two_that_mislead() {
    let best_of_twelve = |history: fn(Ranking, &mut Rng) -> Vec<Ranking>| {
        mean(10, |seed| {
            let (times, mut random) = (Times::new(seed), Rng::with_seed(!seed));
            search(&times, &history(times.ranking(&mut random), &mut random), 12, seed).0
        })
    };
    let winner = best_of_twelve(|ranking, _| vec![ranking[..1].to_vec()]);
    let whole = best_of_twelve(|ranking, _| vec![ranking]);
    let mixed = best_of_twelve(|ranking, random| {
        let [a, b] = [(); 2].map(|()| Times::new(random.u64(..)).ranking(random));
        vec![a, b, ranking]
    });
    assert!(whole < 1.1 && whole < winner && mixed < winner, "{whole} {mixed} {winner}");
}

#[test]
fn history_is_dropped_by_trial_25_if_it_is_shuffled_or_inverted_and_kept_if_it_predicts() {
    let is_kept = |seed, change: fn(&mut Ranking, &mut Rng)| {
        let (times, mut random) = (Times::new(seed), Rng::with_seed(!seed));
        let mut ranking = times.ranking(&mut random);
        change(&mut ranking, &mut random);
        search(&times, &[ranking], 26, seed).1
    };
    most_seeds(5, |seed| is_kept(seed, |_, _| {}));
    most_seeds(5, |seed| !is_kept(seed, |ranking, random| random.shuffle(ranking)));
    every_seed(3, |seed| assert!(!is_kept(seed, |ranking, _| ranking.reverse())));
}

#[test]
fn a_search_recovers_from_inverted_history() {
    let best = mean(4, |seed| {
        let times = Times::new(seed);
        let mut ranking = times.ranking(&mut Rng::with_seed(!seed));
        ranking.reverse();
        search(&times, &[ranking], 40, seed).0
    });
    assert!(best < 1.1, "{best}");
}

/// The mean time of the first variants that jobs at a shape try, after the default.
fn first_trials(rt: &mut ScriptedRuntime, n: usize, times: &Times, count: usize) -> f64 {
    let (problem, mut tried) = (problem(rt, n), IndexSet::from([Point::DEFAULT]));
    while tried.len() <= count {
        let mut run = |kernel: &ComputeKernel, _| {
            tried.insert(kernel.point);
            times.run(kernel)
        };
        rt.serve(&problem, &mut run).unwrap();
    }
    tried.iter().skip(1).map(|&point| times.of(point)).sum::<f64>() / count as f64
}

#[test]
fn jobs_try_faster_variants_after_a_search_on_another_device_or_at_another_shape() {
    let cold = |seed| runtime(seed, ProfileData::default());
    let from_nothing = mean(3, |seed| first_trials(&mut cold(seed), 4096, &Times::new(seed), 12));
    let after_a_device = mean(3, |seed| {
        let (mut other, times, mut profile) =
            (cold(!seed), Times::new(seed), ProfileData::default());
        let entry =
            other.search(&problem(&other, 512), 30, &mut |it: &ComputeKernel, _| times.run(it));
        profile.devices.insert("another device".into(), entry);
        first_trials(&mut runtime(seed, profile), 4096, &times, 12)
    });
    let after_a_shape = mean(3, |seed| {
        let (mut rt, times) = (cold(seed), Times::new(seed));
        first_trials(&mut rt, 512, &times, 30);
        // Unlike jobs, a bare search takes no candidates from other shapes.
        let mut others = 0.0;
        rt.search(&problem(&rt, 4096), 13, &mut |kernel: &ComputeKernel, _| {
            if kernel.point != Point::DEFAULT {
                others += times.of(kernel.point);
            }
            times.run(kernel)
        });
        others / 12.0
    });
    assert!(after_a_device < 0.8 * from_nothing, "{after_a_device} {from_nothing}");
    assert!(after_a_shape < 0.8 * from_nothing, "{after_a_shape} {from_nothing}");
}

/// A variant of the kernel `k`, which failed if it has no time.
fn saved(parameters: &[(&str, i64)], nanoseconds: Option<u64>) -> Saved {
    let parameters = parameters.iter().map(|&(name, value)| (name.into(), Value::Int(value)));
    Saved {
        kernel: "k".into(),
        parameters: BTreeMap::from_iter(parameters),
        identity: Fingerprint::default(),
        serving: false,
        trusted: false,
        nanoseconds: nanoseconds.into_iter().collect(),
        failure: if nanoseconds.is_none() { Some("it failed".into()) } else { None },
    }
}

/// A search of this many variants, whose best is the point `best`.
fn saved_search(best: i64, len: i64) -> Vec<Saved> {
    let values = |point: i64| [("A", point % 6), ("B", point / 6 % 6), ("C", point / 36 % 6)];
    (best..best + len).map(|point| saved(&values(point), Some(1 + point as u64))).collect()
}

fn store(profile: &mut ProfileData, device: &str, n: i64, candidates: Vec<Saved>) {
    let family = profile.devices.entry(device.into()).or_default().family_mut("op", "op");
    let shape = ShapeEntry { extents: vec![n], candidates, ..Default::default() };
    family.shapes.insert(format!("op n={n}"), shape);
}

fn look_up(archive: &SearchArchive, profile: &ProfileData, n: i64) -> Vec<Ranking> {
    let rt = runtime(0, ProfileData::default());
    let template = rt.implementations.kernels[0].template();
    archive.nearest(
        &LoadedProfile::new(profile.clone()),
        &Query { family: "op", device: "own", extents: &[n], template, records: &[] },
    )
}

#[test]
fn the_shipped_search_is_the_nearest_of_that_kernel_and_type_without_its_lost_variants() {
    let search = |kernel: &str, dtype: &str, n: i64, best: i64| {
        serde_json::json!({
            "operation": "op", "kernel": kernel, "dtype": dtype, "extents": [n],
            "parameters": ["B", "A"], "variants": [[0, best], [9, 0], [2, 1]],
        })
    };
    let all =
        [("k", "f32", 10, 1), ("k", "f32", 3000, 2), ("k", "f16", 999, 3), ("j", "f32", 999, 4)];
    let all = all.map(|(kernel, dtype, n, best)| search(kernel, dtype, n, best));
    let all: Vec<ShippedSearch> = serde_json::from_value(all.into()).unwrap();
    let rt = runtime(0, ProfileData::default());
    let (template, problem) = (rt.implementations.kernels[0].template(), problem(&rt, 1000));
    assert_eq!(shipped::nearest(&all, template, &problem), Some(vec![Point(2), Point(13)]));
    assert_eq!(shipped::nearest(&all[2..], template, &problem), None);
    assert_eq!(shipped::nearest(&all[..1], template, &problem), None, "it is too far off");
}

#[test]
fn a_look_up_finds_a_few_near_or_long_searches_among_thousands() {
    let (archive, mut profile) = (SearchArchive::default(), ProfileData::default());
    for n in 1..3000 {
        store(&mut profile, "own", 10 * n, saved_search(n % 200, 2));
        archive.record("own".into(), vec![10 * n + 1_000_000], saved_search(0, 2));
    }
    store(&mut profile, "own", 50_000, saved_search(7, 150));
    for device in 0..20 {
        store(&mut profile, &format!("other {device:02}"), 10_001 + device, saved_search(100, 9));
    }
    let found =
        |n| Vec::from_iter(look_up(&archive, &profile, n).iter().map(|it| (it[0].0, it.len())));
    assert_eq!(found(10_000), [vec![(7, 150)], vec![(100, 9); 7]].concat());

    profile.devices.retain(|device, _| device == "own");
    let archive = SearchArchive::default();
    archive.record("own".into(), vec![50_000], saved_search(8, 160));
    let found = Vec::from_iter(look_up(&archive, &profile, 10_124).into_iter().map(|it| it[0].0));
    assert_eq!(found, [8, 1012 % 200, 1013 % 200]);
}

#[test]
fn a_search_of_an_edited_kernel_is_used_as_far_as_it_fits() {
    let mut profile = ProfileData::default();
    let candidates = vec![
        saved(&[("A", 5)], None),
        saved(&[("A", 99)], Some(1)),
        saved(&[("A", 2), ("GONE", 1)], Some(30)),
        saved(&[("A", 2), ("GONE", 2)], Some(10)),
        saved(&[("A", 1), ("B", 1)], Some(20)),
        Saved { serving: true, ..saved(&[("A", 3)], Some(11)) },
        Saved { kernel: "another".into(), ..saved(&[("A", 4)], Some(1)) },
    ];
    store(&mut profile, "other", 64, candidates);
    store(&mut profile, "broken", 64, vec![saved(&[("A", 1)], None)]);
    assert_eq!(look_up(&SearchArchive::default(), &profile, 64), [[3, 2, 7, 5].map(Point)]);
}

#[test]
fn first_choices_follow_a_small_axis_and_return_to_a_kernel_that_lost_at_other_sizes() {
    let size = |name| format!("{{ name = '{name}', type = 'u32', role = 'size' }}");
    let kernel = |name, is_reference| {
        format!(
            "[[kernel]]\nname = '{name}'\nfunction = 'none'\nany_shape = true\nreference = {is_reference}\n"
        )
    };
    let toml = format!(
        "[operation]\nname = 'op'\nargs = [{{ name = 'out', access = 'write', type = 'f32', shape = [1] }}, {}]\n{}",
        ["m", "n", "stride"].map(size).join(", "),
        [kernel("plain", true), kernel("tiled", false), kernel("dense", false)].concat()
    );
    let loss = |seed| {
        let settings = settings::Selector { seed, max_trial: Duration::ZERO, ..Default::default() };
        let mut rt = ScriptedRuntime::new(&toml, settings, None, ProfileData::default()).unwrap();
        let (operation, mut random) = (rt.implementations.operation.clone(), Rng::with_seed(seed));
        let shape = |[m, n, stride]: [u32; 3]| {
            Problem::new(&operation, [("m", m), ("n", n), ("stride", stride)]).unwrap()
        };
        rt.prove_all(&shape([1, 1, 1])).unwrap();
        let losses = Vec::from_iter((0..160).map(|_| {
            let [m, n] = [(); 2].map(|()| (9.0 * random.f64()).exp() as u32);
            let (stride, work) = (random.u32(1..=2), f64::from(m * n));
            let times =
                [2e3 + work, 2e4 + work / 4.0, (2e3 + work) * [0.5, 2.0][stride as usize - 1]];
            let time = |kernel: &ComputeKernel| {
                let mut names = ["plain", "tiled", "dense"].into_iter();
                times[names.position(|name| name == kernel.template().name()).unwrap()]
            };
            let mut run = |kernel: &ComputeKernel, _| {
                Some(Duration::from_secs_f64(1e-9 * time(kernel) * noise(&mut random, 0.03)))
            };
            let choice = rt.serve(&shape([m, n, stride]), &mut run).unwrap();
            (time(&choice.kernel) / times.into_iter().fold(f64::MAX, f64::min)).ln()
        }));
        losses[80..].iter().sum::<f64>() / 80.0
    };
    // Now and then a kernel is never tried where it wins, so the claim is for the median seed.
    let mut losses = Vec::from_iter(seeds(9).map(loss));
    losses.sort_by(f64::total_cmp);
    assert!(losses[4] < 0.05, "{losses:?}");
}
