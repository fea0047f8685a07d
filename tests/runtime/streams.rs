//! Streams, weighted sampling and batches of like length.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use consort::train::{DataLoader, StreamLoader};
use consort::{Error, ErrorKind, Generator, Result};

use crate::harness::*;

/// The examples, and the state of the batch's generator.
type Batch = (Vec<usize>, String);

fn collate(rows: Vec<usize>, generator: &Generator) -> Result<Batch> {
    Ok((rows, format!("{generator:?}")))
}

fn stream(len: usize, batch_size: usize) -> StreamLoader<usize, Batch> {
    StreamLoader::new(move |_| Ok((0..len).map(Ok)), batch_size, collate).unwrap()
}

fn all(loader: impl Iterator<Item = Result<Batch>>) -> Vec<Batch> {
    loader.map(Result::unwrap).collect()
}

fn examples(batches: &[Batch]) -> Vec<usize> {
    batches.iter().flat_map(|batch| batch.0.clone()).collect()
}

fn length(example: usize) -> usize {
    example * 37 % 101
}

fn stored<T: serde::Serialize + serde::de::DeserializeOwned>(position: T) -> T {
    serde_json::from_value(serde_json::to_value(position).unwrap()).unwrap()
}

#[test]
fn a_stream_gives_each_example_once_a_pass_and_resumes_after_any_batch() {
    watched(|| {
        for (len, buffer, groups, drops) in [
            (23, 5, false, false),
            (23, 40, false, true),
            (24, 24, false, false),
            (7, 1, false, true),
            (161, 16, true, false),
            (155, 9, true, true),
        ] {
            let new = || {
                let loader = stream(len, 3).shuffle(1, buffer).epochs(2);
                let loader = if groups { loader.group_by_length(|&example| length(example)) } else { loader };
                if drops { loader.drop_last() } else { loader }
            };
            let want = all(new());
            let seen = examples(&want);
            let each = if drops { len / 3 * 3 } else { len };
            assert_eq!(seen.len(), 2 * each);
            assert!(seen.chunks(each).all(|pass| pass.iter().collect::<std::collections::BTreeSet<_>>().len() == each));
            assert_eq!(seen[..each] == seen[each..], buffer == 1);
            let mut first = new();
            for taken in 0..=want.len() {
                let mut second = new();
                second.seek(stored(first.position())).unwrap();
                assert_eq!(all(second), want[taken..], "{len} examples, after {taken} batches");
                first.next();
            }
            assert_eq!((first.position().epoch, first.position().offset), (2, 0));
        }
    });
}

#[test]
fn resuming_reads_only_what_the_buffer_held() {
    struct Seeking(usize, Arc<AtomicUsize>);

    impl Iterator for Seeking {
        type Item = Result<usize>;

        fn next(&mut self) -> Option<Result<usize>> {
            self.nth(0)
        }

        fn nth(&mut self, skipped: usize) -> Option<Result<usize>> {
            self.1.fetch_add(1, SeqCst);
            self.0 += skipped + 1;
            Some(Ok(self.0 - 1))
        }
    }

    let mut first = stream(usize::MAX, 10).shuffle(0, 100);
    first.nth(999).unwrap().unwrap();
    let reads = Arc::new(AtomicUsize::new(0));
    let counter = reads.clone();
    let mut second = StreamLoader::new(move |_| Ok(Seeking(0, counter.clone())), 10, collate).unwrap().shuffle(0, 100);
    second.seek(first.position()).unwrap();
    assert_eq!(second.next().unwrap().unwrap(), first.next().unwrap().unwrap());
    assert!(reads.load(SeqCst) <= 100 + 5 * 10);
}

#[test]
fn a_streams_mistakes_are_errors() {
    watched(|| {
        let example = |row| if row == 2 { Err(Error::new(ErrorKind::File, "line 2")) } else { Ok(row) };
        let mut loader = StreamLoader::new(move |_| Ok((0..6).map(example)), 2, collate).unwrap().epochs(1);
        let outcomes: Vec<_> =
            loader.by_ref().map(|batch| batch.map(|batch| batch.0).map_err(|error| error.to_string())).collect();
        assert_eq!(outcomes, [Ok(vec![0, 1]), Err("line 2".into()), Ok(vec![4, 5])]);
        assert!(loader.next().is_none() && loader.position().epoch == 1);

        assert_eq!(stream(0, 2).map(|batch| assert_mentions(batch.unwrap_err(), &["too few examples"])).count(), 1);
        assert_mentions(stream(1, 2).drop_last().next().unwrap().unwrap_err(), &["too few examples"]);
        let panicking = |_| Ok((0..3).map(|_| -> Result<usize> { panic!("on purpose") }));
        assert_mentions(
            StreamLoader::new(panicking, 2, collate).unwrap().next().unwrap().unwrap_err(),
            &["on purpose"],
        );

        let mut long = stream(50, 4).shuffle(3, 8);
        long.nth(5).unwrap().unwrap();
        assert_mentions(
            stream(50, 4).shuffle(3, 9).seek(long.position()).unwrap_err(),
            &["buffer of 8", "buffer of 9"],
        );
        let mut short = stream(20, 4).shuffle(3, 8);
        short.seek(long.position()).unwrap();
        assert_mentions(short.next().unwrap().unwrap_err(), &["after 32 examples", "fewer"]);
    });
}

#[test]
fn batches_of_like_length_need_little_padding() {
    let padding = |batches: Vec<Batch>| {
        let mut seen = examples(&batches);
        seen.sort();
        assert!(seen.into_iter().eq(0..1003));
        let longest = |rows: &[usize]| rows.iter().map(|&row| length(row)).max().unwrap();
        assert!(!batches[..50].is_sorted_by_key(|batch| std::cmp::Reverse(longest(&batch.0))));
        batches.iter().flat_map(|(rows, _)| rows.iter().map(|&row| longest(rows) - length(row))).sum::<usize>()
    };
    let indexed = || DataLoader::new(0..1003, 8, collate).unwrap().shuffle(0).epochs(1);
    let plain = padding(all(indexed()));
    assert!(20 * padding(all(indexed().group_by_length((0..1003).map(length).collect()).unwrap())) < plain);
    assert!(20 * padding(all(stream(1003, 8).shuffle(0, 64).epochs(1).group_by_length(|&row| length(row)))) < plain);
}

#[test]
fn examples_are_drawn_by_their_weights() {
    let loader = || DataLoader::new(0..5, 4, collate).unwrap();
    let seen = examples(&all(loader().weighted(&[0.0, 1.0, 0.0, 3.0, 0.0]).unwrap().epochs(800)));
    let counts = [0, 1, 2, 3, 4].map(|example| seen.iter().filter(|&&own| own == example).count());
    assert!(matches!(counts, [0, 900..1100, 0, 2900..3100, 0]), "{counts:?}");
    for (weights, cause) in [
        (&[1.0][..], "1 weights for 5"),
        (&[0.0; 5], "every weight"),
        (&[1.0, -1.0, 1.0, 1.0, 1.0], "example 1"),
        (&[f64::NAN; 5], "NaN"),
    ] {
        assert_mentions(loader().weighted(weights).unwrap_err(), &[cause]);
    }
    assert_mentions(loader().group_by_length(vec![1]).unwrap_err(), &["1 lengths for 5"]);
}

#[test]
fn weighted_and_grouped_batches_resume_exactly_and_only_in_the_same_order() {
    let new = |batch_size, first: f64| {
        let weights: Vec<f64> = (0..230).map(|example| first + f64::from(example)).collect();
        let loader = DataLoader::new(0..230, batch_size, collate).unwrap().weighted(&weights).unwrap();
        loader.group_by_length((0..230).map(length).collect()).unwrap().shuffle(4).epochs(2)
    };
    let want = all(new(3, 1.0).workers(0));
    for taken in [1, 50, 77, 100] {
        let mut first = new(3, 1.0);
        first.nth(taken - 1);
        let mut second = new(3, 1.0).workers(3);
        second.seek(stored(first.position())).unwrap();
        assert_eq!(all(second), want[taken..]);
        assert!(new(4, 1.0).seek(first.position()).is_err() && new(3, 2.0).seek(first.position()).is_err());
    }
}
