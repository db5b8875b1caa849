//! Random programs give the same words through the translator as through wgpu.

use super::Program;
use super::generator::{INPUTS, THREADS, generate};
use crate::support::{frozen, native_devices};

/// `PROGRAMS=1000` in the environment runs more.
const PROGRAMS: u64 = 20;

/// The words in one element of `out`.
fn record_words(source: &str) -> usize {
    let module = naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let (_, record) =
        module.types.iter().find(|(_, ty)| ty.name.as_deref() == Some("Record")).unwrap();
    record.inner.size(module.to_ctx()) as usize / 4
}

#[test]
fn random_programs_agree_with_wgpu() {
    let count = std::env::var("PROGRAMS").map_or(PROGRAMS, |count| count.parse().unwrap());
    let wgpu = frozen("gpu0");
    let devices = Vec::from_iter(native_devices().into_iter().map(|name| (name, frozen(name))));
    let (mut faults, mut first_source) = (Vec::new(), None);
    for seed in 0..count {
        let mut random = fastrand::Rng::with_seed(seed);
        let source = generate(&mut random);
        let words = THREADS * record_words(&source);
        let x = Vec::from_iter(
            (0..THREADS * INPUTS).map(|_| random.u32(..) >> random.choice([0, 0, 24, 29]).unwrap()),
        );
        let program = Program { x, ..Program::new(source) };
        let expected =
            program.run(&wgpu, words).unwrap_or_else(|error| panic!("{error}\n{}", program.source));
        assert_ne!(expected[0], expected[words / THREADS], "seed {seed} ignores its input");
        for (name, rt) in &devices {
            let fault = match program.run(rt, words) {
                Err(error) => error.to_string(),
                Ok(out) => match (0..words).find(|&at| out[at] != expected[at]) {
                    Some(at) => format!("out[{at}] is {:#x}, not {:#x}", out[at], expected[at]),
                    None => continue,
                },
            };
            faults.push(format!("seed {seed} on {name}: {fault}"));
            first_source.get_or_insert_with(|| program.source.clone());
        }
    }
    assert!(faults.is_empty(), "{}\n{}", first_source.unwrap_or_default(), faults.join("\n"));
}
