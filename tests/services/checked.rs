use std::io::{self, BufRead, Cursor, ErrorKind, Read, Seek, SeekFrom, Write};
use std::pin::pin;

use futures::executor::block_on;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::*;

type Polled<T> = Poll<io::Result<T>>;

/// A JSON array of strings that never ends.
fn endless_json() -> impl Read {
    struct Items(usize);
    impl Read for Items {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            for byte in buffer.iter_mut() {
                *byte = b"\"item\","[self.0 % 7];
                self.0 += 1;
            }
            Ok(buffer.len())
        }
    }
    Read::chain(&b"["[..], Items(0))
}

#[track_caller]
fn assert_out_of_memory(error: io::Error) {
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_own_limit(&error.downcast().unwrap());
}

#[test]
fn a_parser_of_an_endless_body_fails_alone() {
    let runtime = runtime();
    let (huge, small) = (limited(&runtime, 2), limited(&runtime, 2));
    let parse = |task: &Task, body: &mut dyn Read| {
        task.in_scope(|| serde_json::from_reader::<_, Vec<String>>(task.checked(body)))
    };
    assert_out_of_memory(parse(&huge, &mut endless_json()).unwrap_err().into());
    assert!(huge.peak_bytes() < 5 * MIB && huge.used_bytes() < 1024);
    assert_eq!(parse(&small, &mut &b"[\"a\"]"[..]).unwrap(), ["a"]);
}

#[test]
fn an_endless_line_and_an_endless_copy_stop() {
    let runtime = runtime();
    let task = limited(&runtime, 2);
    let mut lines = task.checked(io::BufReader::new(io::repeat(b'a'))).lines();
    assert_out_of_memory(task.in_scope(|| lines.next().unwrap().unwrap_err()));

    // The writer's own growth is charged, though its caller is in no scope.
    let task = limited(&runtime, 2);
    assert_out_of_memory(io::copy(&mut io::repeat(1), &mut task.checked(Vec::new())).unwrap_err());
    assert!(task.peak_bytes() < 7 * MIB);
}

#[test]
fn data_passes_unchanged_and_a_failed_call_moves_none() {
    let runtime = runtime();
    let task = limited(&runtime, 2);
    let (mut file, mut word) = (task.checked(Cursor::new(Vec::new())), [0; 3]);
    file.write_all(b"one two six").unwrap();
    file.seek(SeekFrom::Start(4)).unwrap();
    file.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"two");
    task.cancel("enough");
    assert_eq!(file.read(&mut word).unwrap_err().kind(), ErrorKind::Other);
    assert!(file.write(b"x").is_err() && file.flush().is_err());
    assert_eq!(file.get_ref().position(), 7);
    assert_eq!(file.into_inner().into_inner(), b"one two six");
}

#[test]
fn an_iterator_ends_with_one_error() {
    let runtime = runtime();
    let task = limited(&runtime, 8);
    assert_eq!(task.checked(1..4).collect::<Result<Vec<_>, _>>().unwrap(), [1, 2, 3]);
    let blocks = task.tracker("blocks");
    let items: Vec<_> = task.in_scope(|| blocks.checked((0..).map(|_| block(3))).collect());
    assert!(matches!(items[..], [Ok(_), Ok(_), Ok(_), Err(_)]));
    assert_eq!(blocks.used_bytes() / MIB, 9);
}

#[test]
fn a_stream_that_is_always_ready_stops_within_one_poll_of_its_consumer() {
    let runtime = runtime();
    let task = limited(&runtime, 8);
    let mut blocks = task.checked(stream::repeat_with(|| block(1)));
    assert_own_limit(&block_on(task.run(blocks.by_ref().try_collect::<Vec<_>>())).unwrap_err());
    assert!(task.peak_bytes() < 10 * MIB && block_on(blocks.next()).is_none());
}

#[test]
fn a_source_that_ends_because_its_task_stopped_does_not_look_complete() {
    /// Its task is cancelled during each call, which then finds no data.
    struct Cut(Task);
    impl Cut {
        fn end<T>(&self, end: T) -> T {
            self.0.cancel("enough");
            end
        }
    }
    impl Read for Cut {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            self.end(Ok(0))
        }
    }
    impl BufRead for Cut {
        fn fill_buf(&mut self) -> io::Result<&[u8]> {
            self.end(Ok(&[]))
        }
        fn consume(&mut self, _: usize) {}
    }
    impl AsyncRead for Cut {
        fn poll_read(self: Pin<&mut Self>, _: &mut Context, _: &mut ReadBuf) -> Polled<()> {
            self.end(Poll::Ready(Ok(())))
        }
    }
    impl AsyncBufRead for Cut {
        fn poll_fill_buf(self: Pin<&mut Self>, _: &mut Context) -> Polled<&[u8]> {
            self.end(Poll::Ready(Ok(&[])))
        }
        fn consume(self: Pin<&mut Self>, _: usize) {}
    }
    let (runtime, cx) = (runtime(), &mut Context::from_waker(Waker::noop()));
    let cut = || {
        let task = limited(&runtime, 8);
        task.checked(Cut(task.clone()))
    };
    assert!(cut().read(&mut [0]).is_err() && cut().fill_buf().is_err());
    assert!(cut().read_vectored(&mut [io::IoSliceMut::new(&mut [0])]).is_err());
    assert!(matches!(pin!(cut()).poll_fill_buf(cx), Poll::Ready(Err(_))));
    let mut bytes = [0; 2];
    let mut half_full = ReadBuf::new(&mut bytes);
    half_full.put_slice(b"a");
    assert!(matches!(pin!(cut()).poll_read(cx, &mut half_full), Poll::Ready(Err(_))));

    let items = |cut: Cut| std::iter::from_fn(move || cut.end(None::<u8>));
    let task = limited(&runtime, 8);
    assert!(matches!(task.checked(items(Cut(task.clone()))).next(), Some(Err(_))));
    let task = limited(&runtime, 8);
    let mut stream = task.checked(stream::iter(items(Cut(task.clone()))));
    assert!(matches!(block_on(stream.next()), Some(Err(_))));
}

#[test]
fn a_cancellation_wakes_both_halves_of_a_silent_socket() {
    struct Silent;
    impl AsyncRead for Silent {
        fn poll_read(self: Pin<&mut Self>, _: &mut Context, _: &mut ReadBuf) -> Polled<()> {
            Poll::Pending
        }
    }
    impl AsyncWrite for Silent {
        fn poll_write(self: Pin<&mut Self>, _: &mut Context, _: &[u8]) -> Polled<usize> {
            Poll::Pending
        }
        fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Polled<()> {
            Poll::Pending
        }
        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Polled<()> {
            Poll::Pending
        }
    }
    let runtime = runtime();
    let task = limited(&runtime, 8);
    let (mut socket, reader, writer) = (pin!(task.checked(Silent)), Woken::new(), Woken::new());
    let mut poll_both = || {
        let read = reader.with(|cx| socket.as_mut().poll_read(cx, &mut ReadBuf::new(&mut [0])));
        (read, writer.with(|cx| socket.as_mut().poll_write(cx, b"x")))
    };
    assert!(matches!(poll_both(), (Poll::Pending, Poll::Pending)));
    task.cancel("enough");
    assert!(reader.is_woken() && writer.is_woken());
    assert!(matches!(poll_both(), (Poll::Ready(Err(_)), Poll::Ready(Err(_)))));
}
