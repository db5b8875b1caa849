//! Seeded damage to valid files, for the readers' property tests.
//!
//! With `KERNELYARD_FUZZ_SECONDS=600`, each test goes on for that long.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;

const ROUNDS: u64 = 400;

/// Pieces that readers trip on, with a space between them.
const PIECES: &str = "0 -1 2 255 65536 4294967296 9223372036854775807 -9223372036854775808 \
    18446744073709551616 1e308 1e-320 nan inf 0.0 1,5 1.234 \" ' ( ) [ ] { } {{ }} {% %} , ; . .. // % * - \
    = == < # \\ \n \r \t \0 \u{feff} é 𝛑 İ true f16 u8 pow( ceil_log( ceil_div( not if else";

/// Gives `read` damaged copies of the samples. It must return, and says whether it took the input.
pub fn fuzz(samples: &[&[u8]], mut read: impl FnMut(&[u8]) -> bool) {
    assert!(samples.iter().all(|sample| read(sample)), "a sample is refused as it is");
    let time =
        std::env::var("KERNELYARD_FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let (started, mut counts) = (Instant::now(), [0u64; 2]);
    for seed in
        (0..).take_while(|&seed| seed < ROUNDS || started.elapsed() < Duration::from_secs(time))
    {
        let random = &mut Rng::with_seed(seed);
        let mut input = random.choice(samples).unwrap().to_vec();
        (0..1 << random.u32(..3)).for_each(|_| damage(&mut input, samples, random));
        let is_taken = catch_unwind(AssertUnwindSafe(|| read(&input)))
            .unwrap_or_else(|_| panic!("seed {seed} panics:\n{}", String::from_utf8_lossy(&input)));
        counts[usize::from(is_taken)] += 1;
    }
    println!("{} inputs refused, and {} taken", counts[0], counts[1]);
    assert!(!counts.contains(&0), "the reader took every input, or none");
}

fn damage(input: &mut Vec<u8>, samples: &[&[u8]], random: &mut Rng) {
    let word = |text: &[u8], random: &mut Rng| {
        let at = random.usize(..=text.len());
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric();
        at - text[..at].iter().rev().take_while(is_in_word).count()
            ..at + text[at..].iter().take_while(is_in_word).count()
    };
    let stretch = |text: &[u8], random: &mut Rng| {
        let start = random.usize(..=text.len());
        start..text.len().min(start + (1 << random.u32(..7)))
    };
    let other = *random.choice(samples).unwrap();
    let piece = random.choice(Vec::from_iter(PIECES.split(' '))).unwrap().as_bytes();
    let (place, new) = match random.u32(..10) {
        0..3 => (word(input, random), piece.to_vec()),
        3..6 => (word(input, random), other[word(other, random)].to_vec()),
        6 => (stretch(input, random), Vec::new()),
        7 => (stretch(input, random), other[stretch(other, random)].to_vec()),
        8 => (word(input, random), piece.repeat(random.usize(..200))),
        _ => {
            let at = random.usize(..=input.len());
            (at..input.len().min(at + 1), vec![random.u8(..)])
        }
    };
    input.splice(place, new);
}
