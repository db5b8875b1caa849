use std::collections::HashSet;

use fastrand::Rng;

use super::*;
use crate::kernel::DType;

fn positions(view: &View) -> Vec<usize> {
    view.axes.iter().fold(vec![view.offset], |starts, axis| {
        let along =
            |start: usize| (0..axis.size as isize).map(move |at| start as isize + at * axis.stride);
        starts.into_iter().flat_map(along).map(|position| position as usize).collect()
    })
}

fn random_view(random: &mut Rng) -> View {
    let shape = [[6, 5, 8], [4, 12, 5], [2, 3, 40]][random.usize(..3)];
    (0..3).fold(View::contiguous(0, &shape), |view, axis| {
        let start = random.usize(..shape[axis]);
        let step = random.isize(1..4) * if random.bool() { 1 } else { -1 };
        view.slice(axis, start..random.usize(start + 1..=shape[axis])).step_by(axis, step)
    })
}

#[test]
fn two_views_overlap_exactly_when_they_share_a_position() {
    let (mut random, mut interleaved) = (Rng::with_seed(1), 0);
    for _ in 0..5000 {
        let [a, b] = [(); 2].map(|()| random_view(&mut random));
        let of_a = HashSet::<usize>::from_iter(positions(&a));
        let is_shared = positions(&b).iter().any(|position| of_a.contains(position));
        assert_eq!(a.overlaps(&b), is_shared, "{a:?} {b:?}");
        interleaved += usize::from(!is_shared && a.span().contains(&b.offset));
    }
    assert!(interleaved > 100);
}

#[test]
fn large_interleaved_views_are_found_to_be_apart() {
    let all = || View::contiguous(0, &[1 << 24, 1 << 10]);
    assert!(!all().step_by(1, 2).overlaps(&all().slice(1, 1..1024).step_by(1, 2)));
    assert!(!all().slice(1, 0..500).overlaps(&all().slice(1, 500..1024)));
    assert!(all().slice(1, 0..501).overlaps(&all().slice(1, 500..1024)));
}

#[test]
fn a_reshape_keeps_the_order_of_the_elements_or_is_refused() {
    let (mut random, mut kept) = (Rng::with_seed(2), 0);
    for _ in 0..2000 {
        let view = random_view(&mut random);
        let divisors = Vec::from_iter((1..=view.len()).filter(|it| view.len().is_multiple_of(*it)));
        let rows = divisors[random.usize(..divisors.len())];
        let (all, cols) = (positions(&view), view.len() / rows);
        let stride =
            |apart: usize| all.get(apart).map_or(0, |&next| next as isize - all[0] as isize);
        let axes =
            [Axis { size: rows, stride: stride(cols) }, Axis { size: cols, stride: stride(1) }];
        let is_possible = positions(&View { offset: all[0], axes: axes[..].into() }) == all;
        let reshaped = view.reshape(&[rows, 1, cols]);
        kept += usize::from(is_possible && !view.is_contiguous());
        assert_eq!(reshaped.map(|it| positions(&it)), is_possible.then_some(all), "{view:?}");
    }
    assert!(kept > 100);
}

#[test]
fn a_drawn_view_keeps_every_promise_of_its_kind() {
    let mut random = Rng::with_seed(3);
    for _ in 0..2000 {
        let shape = [random.usize(1..100), random.usize(1..9)];
        let shape = &shape[..random.usize(1..=2)];
        let dtype = [DType::U8, DType::F16, DType::F32, DType::Struct(12)][random.usize(..4)];
        let kind = ViewKind::draw(random.usize(shape.len()..=5), random.bool(), &mut random);
        let view = kind.draw_view(shape, dtype, &mut random);
        let drawn = ViewKind::of(&view, dtype);
        assert_eq!((drawn.rank, view.len()), (kind.rank, shape.iter().product()));
        assert!(drawn.rows as u8 >= kind.rows as u8, "{view:?} is no {kind}");
        assert!(kind.is_reversed || !drawn.is_reversed, "{view:?} is no {kind}");
        let distinct = HashSet::<usize>::from_iter(positions(&view)).len();
        assert!(kind.is_broadcast || distinct == view.len(), "{view:?} is no {kind}");
    }
}
